"""Owns the pool's tensors and runs one step of the model over them, under a graph when the step only decodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixattn.counts import cdiv
from prefixattn.ops import Plan, plan_attention
from prefixattn.ops.backends import resolve
from prefixattn.ops.layers import log_softmax

from ..llama import Llama
from ..prompts import Tokens

GRAPH_SIZES = (1, 16, 64, 128, 256)  # padding up to the next one fills a matmul tile, and so costs little
MAX_REQUESTS = GRAPH_SIZES[-1]
MOST_CPU_GRAPH_ROWS = 16  # in a larger step Python's share is small
MAX_LOGIT_ROWS = 256  # at a time: with a vocabulary of 128,000, their log-probabilities take 130 MB


class Chunk(NamedTuple):
    """One request's share of a step."""

    tokens: Tokens
    start: int  # the position of the first of them
    pages: NDArray[np.int32]
    logit_rows: int  # how many of the last tokens need logits


class Step(NamedTuple):
    """Chunks packed into host tensors."""

    inputs: Tensor  # int64 [3, tokens]: token ids, positions, slots
    batch: tuple[Tensor, Tensor, Tensor]  # cu_seqlens_q, seqused_k, block_table
    logit_rows: Tensor


class Graph(NamedTuple):
    """The buffers that a captured step reads. `replay` returns the one that it writes."""

    inputs: Tensor
    plan: Plan
    replay: Callable[[], Tensor]


def capture(forward: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record `forward` in a CUDA graph, and return what replays it."""
    graph = torch.cuda.CUDAGraph()
    # Without a stream of our own, the capture would use one on whichever device was captured on first.
    recording = torch.cuda.graph(graph, stream=torch.cuda.Stream(device))
    # A capture makes random-number state that later captures write, the caller's too, so it must be a normal tensor.
    with torch.cuda.device(device), torch.inference_mode(False), recording, torch.inference_mode():
        out = forward()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


class Runner:
    def __init__(self, model: Llama, pages: int, page_size: int) -> None:
        config = model.config
        self.model, self.page_size = model, page_size
        shape = (config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, config.head_dim)
        self.kv = torch.empty(shape, dtype=model.dtype, device=model.device)  # a host touches no page until its use
        self._max_pages = min(pages, cdiv(config.max_position_embeddings, page_size))
        self._graphs: dict[int, Graph] = {}
        self._on_cpu_kernels = resolve(model.backend, model.device) == "cpu"

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The last hidden states of each chunk's rows that need logits, or if none does, of its last row.

        The next call may overwrite them.
        """
        step = self._pack(chunks)
        if all(len(chunk.tokens) == chunk.logit_rows == 1 for chunk in chunks) and (graph := self._graph(len(chunks))):
            graph.inputs.copy_(_pad(step.inputs, graph.inputs.shape[1]), non_blocking=True)
            graph.plan.update(*step.batch)
            return graph.replay()[: len(chunks)]
        return self._run_eagerly(step)

    @torch.inference_mode()
    def zero_pages(self, pages: NDArray[np.int32]) -> None:
        if len(pages):
            self.kv.index_fill_(2, torch.tensor(pages, dtype=torch.int64, device=self.kv.device), 0)

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        self.kv[:, :, target] = self.kv[:, :, source]

    @torch.inference_mode()
    def warm_up(self, max_tokens: int) -> None:
        """Compile every kernel that a step of up to `max_tokens` can launch."""
        self.model.warm_up(max_tokens, MAX_LOGIT_ROWS)
        log_softmax(self.model.logits(self._run_eagerly(self._idle_step())), backend=self.model.backend)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        self._graphs = {size: self._capture(size) for size in GRAPH_SIZES}

    def _run_eagerly(self, step: Step) -> Tensor:
        token_ids, positions, slots = step.inputs.to(self.kv.device, non_blocking=True)
        logit_rows = step.logit_rows.to(self.kv.device, non_blocking=True)
        return self.model.forward(token_ids, positions, slots, self.kv, self._plan(step))[logit_rows]

    def _graph(self, decodes: int) -> Graph | None:
        """A CPU pays for padding and records in milliseconds, so it makes a graph for each size that comes."""
        if not self._on_cpu_kernels:
            return next((graph for size, graph in self._graphs.items() if size >= decodes), None)
        if decodes <= MOST_CPU_GRAPH_ROWS and decodes not in self._graphs:
            self._graphs[decodes] = self._capture(decodes)
        return self._graphs.get(decodes)

    def _capture(self, size: int) -> Graph:
        step = self._idle_step()
        inputs = _pad(step.inputs, size).to(self.kv.device)
        plan = self._plan(step, size)
        if self._on_cpu_kernels:
            return Graph(inputs, plan, self._record_on_cpu(inputs, plan))

        def forward() -> Tensor:
            return self.model.forward(inputs[0], inputs[1], inputs[2], self.kv, plan)

        forward()  # nothing may compile or load during a capture
        return Graph(inputs, plan, capture(forward, self.kv.device))

    def _record_on_cpu(self, inputs: Tensor, plan: Plan) -> Callable[[], Tensor]:
        from prefixattn.kernels.cpu.runtime.recording import Recording

        (token_ids, positions, slots), model = inputs, self.model
        embedded = model.embed(token_ids, positions)
        recording = Recording(lambda: model.run_layers(*embedded, slots, self.kv, plan))

        def replay() -> Tensor:
            for buffer, values in zip(embedded, model.embed(token_ids, positions)):
                buffer.copy_(values)
            return recording.replay()

        return replay

    def _plan(self, step: Step, size: int | None = None) -> Plan:
        """With a `size`, the plan has fixed buffers for that many decodes."""
        model, config = self.model, self.model.config
        return plan_attention(
            *step.batch,
            num_q_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            page_size=self.page_size,
            dtype=model.dtype,
            device=model.device,
            max_tokens=size,
            max_requests=size,
        )

    def _idle_step(self) -> Step:
        """One token that is written nowhere, with a block table as wide as any step's."""
        step = self._pack([Chunk(np.zeros(1, np.int32), 0, np.zeros(1, np.int32), 1)], self._max_pages)
        step.inputs[2] = -1
        return step

    def _pack(self, chunks: Sequence[Chunk], width: int = 0) -> Step:
        fresh = np.array([len(chunk.tokens) for chunk in chunks], np.int32)
        seqused_k = np.array([chunk.start for chunk in chunks], np.int32) + fresh
        cu_seqlens_q = np.zeros(len(chunks) + 1, np.int32)
        np.cumsum(fresh, out=cu_seqlens_q[1:])
        used = (cdiv(seqused_k, self.page_size)).tolist()
        table = np.zeros((len(chunks), max(width, *used)), np.int32)
        for row, chunk, count in zip(table, chunks, used):
            row[:count] = chunk.pages[:count]

        owner = np.repeat(np.arange(len(chunks)), fresh)
        from_end = cu_seqlens_q[owner + 1] - np.arange(len(owner), dtype=np.int64)  # 1 for a chunk's last token
        positions = seqused_k[owner] - from_end
        slots = table[owner, positions // self.page_size].astype(np.int64) * self.page_size + positions % self.page_size
        inputs = np.stack([np.concatenate([chunk.tokens for chunk in chunks]), positions, slots])
        logit_rows = np.flatnonzero(from_end <= np.array([max(chunk.logit_rows, 1) for chunk in chunks])[owner])
        batch = (torch.from_numpy(cu_seqlens_q), torch.from_numpy(seqused_k), torch.from_numpy(table))
        return Step(torch.from_numpy(inputs), batch, torch.from_numpy(logit_rows))


def _pad(inputs: Tensor, size: int) -> Tensor:
    """Padding is token 0 at position 0, and is written to no slot."""
    padded = torch.tensor([[0], [0], [-1]]).repeat(1, size)
    padded[:, : inputs.shape[1]] = inputs
    return padded
