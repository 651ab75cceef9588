"""Owns the pool's tensors and runs one step of the model over them, under a graph when the step is small."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefixattn.cache import Lease
from prefixattn.counts import cdiv
from prefixattn.ops import Plan, plan_attention
from prefixattn.ops.backends import resolve

from ..llama import Llama
from ..paging import prepare_step, zero_pages
from ..prompts import Tokens
from .graphs import GraphPool

# In tokens. Padding up to the next one fills a matmul tile, and so costs little.
GRAPH_SIZES = (1, 16, 64, 128, 256)
MAX_REQUESTS = GRAPH_SIZES[-1]
MOST_CPU_GRAPH_ROWS = 16  # in a larger step Python's share is small
MAX_LOGIT_ROWS = 256  # at a time: with a vocabulary of 128,000, their log-probabilities take 130 MB


class Chunk(NamedTuple):
    """One request's share of a step."""

    tokens: Tokens
    start: int  # the position of the first of them
    lease: Lease
    logit_rows: int  # how many of the last tokens need logits


class Step(NamedTuple):
    """Chunks packed into host tensors."""

    inputs: Tensor  # int64 [3, tokens]: token ids, positions, slots
    batch: tuple[Tensor, Tensor, Tensor]  # cu_seqlens_q, seqused_k, block_table
    wanted_rows: Tensor  # those that `Runner.run` returns


class Graph(NamedTuple):
    """The buffers that a captured step reads. `replay` returns the one that it writes."""

    inputs: Tensor
    plan: Plan
    replay: Callable[[], Tensor]


class Runner:
    def __init__(self, model: Llama, pages: int, page_size: int) -> None:
        config = model.config
        self.model, self.page_size = model, page_size
        shape = (config.num_hidden_layers, 2, pages, page_size, config.num_key_value_heads, config.head_dim)
        self.kv = torch.empty(shape, dtype=model.dtype, device=model.device)  # a host touches no page until its use
        self._caches = [(k_cache, v_cache) for k_cache, v_cache in self.kv]
        self._max_pages = min(pages, cdiv(config.max_position_embeddings, page_size))
        self._graphs: dict[int, Graph] = {}
        # Graphs hold the weights' addresses, so the runner holds that memory until it has dropped them.
        self._addresses, self._memory = model.store.locate(), model.store.first_memory
        self._on_cpu_kernels = resolve(model.backend, model.device) == "cpu"

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The last hidden states of the rows that need logits, then of the last row of each chunk that has none.

        The next call may overwrite them. Nothing here waits for the device.
        """
        if self.model.version.is_watched:
            self._follow_weights()
        step = self._pack(chunks)
        graph = self._graph(step.inputs.shape[1])
        if graph is None:
            return self._run_eagerly(step)
        graph.inputs.copy_(_pad(step.inputs, graph.inputs.shape[1]), non_blocking=True)
        graph.plan.update(*step.batch)
        return graph.replay()[step.wanted_rows.to(self.kv.device, non_blocking=True)]

    @torch.inference_mode()
    def zero_pages(self, pages: NDArray[np.int32]) -> None:
        zero_pages([self.kv], pages)

    @torch.inference_mode()
    def warm_up(self, max_tokens: int) -> None:
        """Compile every kernel that a step of up to `max_tokens` can launch."""
        self.model.warm_up(max_tokens, MAX_LOGIT_ROWS)
        logits = self.model.logits(self._run_eagerly(self._idle_step()))
        for temperature in 1.0, 0.5:  # the second has float32 logits
            self.model.logprobs(logits, logits.new_zeros(1, dtype=torch.int64), temperature)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """The largest goes first, so that the others fit in the memory that it leaves."""
        pool = GraphPool(self.kv.device)
        self._graphs = {size: self._capture(size, pool) for size in reversed(GRAPH_SIZES)}

    def _follow_weights(self) -> None:
        """They move when they are put in shared memory, for one."""
        if (addresses := self.model.store.locate()) != self._addresses:
            if self._graphs and not self._on_cpu_kernels:
                self.capture_graphs()
            else:
                self._graphs = {}
            self._addresses, self._memory = addresses, self.model.store.first_memory

    def _run_eagerly(self, step: Step) -> Tensor:
        token_ids, positions, slots = step.inputs.to(self.kv.device, non_blocking=True)
        wanted_rows = step.wanted_rows.to(self.kv.device, non_blocking=True)
        return self.model.forward(token_ids, positions, slots, self._caches, self._plan(step))[wanted_rows]

    def _graph(self, tokens: int) -> Graph | None:
        """A CPU pays for padding and records in milliseconds, so it makes a graph for each size that comes."""
        if not self._on_cpu_kernels:
            sizes = [size for size in self._graphs if size >= tokens]
            return self._graphs[min(sizes)] if sizes else None
        if tokens <= MOST_CPU_GRAPH_ROWS and tokens not in self._graphs:
            inputs, plan = self._graph_buffers(tokens)
            self._graphs[tokens] = Graph(inputs, plan, self._record_on_cpu(inputs, plan))
        return self._graphs.get(tokens)

    def _graph_buffers(self, size: int) -> tuple[Tensor, Plan]:
        step = self._idle_step()
        return _pad(step.inputs, size).to(self.kv.device), self._plan(step, size)

    def _capture(self, size: int, pool: GraphPool) -> Graph:
        inputs, plan = self._graph_buffers(size)

        def forward() -> Tensor:
            return self.model.forward(inputs[0], inputs[1], inputs[2], self._caches, plan)

        forward()  # nothing may compile or load during a capture
        return Graph(inputs, plan, pool.capture(forward))

    def _record_on_cpu(self, inputs: Tensor, plan: Plan) -> Callable[[], Tensor]:
        from prefixattn.kernels.cpu.runtime.recording import Recording

        (token_ids, positions, slots), model = inputs, self.model
        embedded = model.embed(token_ids, positions)
        recording = Recording(lambda: model.run_layers(*embedded, slots, self._caches, plan))

        def replay() -> Tensor:
            for buffer, values in zip(embedded, model.embed(token_ids, positions)):
                buffer.copy_(values)
            return recording.replay()

        return replay

    def _plan(self, step: Step, size: int | None = None) -> Plan:
        """With a `size`, the plan has fixed buffers for that many tokens."""
        model, config = self.model, self.model.config
        return plan_attention(
            *step.batch,
            num_q_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            page_size=self.page_size,
            window=config.sliding_window,
            dtype=model.dtype,
            device=model.device,
            max_tokens=size,
            max_requests=size,
        )

    def _idle_step(self) -> Step:
        """One token that is written nowhere, with a block table as wide as any step's."""
        batch = torch.tensor([0, 1]).int(), torch.tensor([1]).int(), torch.zeros(1, self._max_pages, dtype=torch.int32)
        return Step(torch.tensor([[0], [0], [-1]]), batch, torch.tensor([0]))

    def _pack(self, chunks: Sequence[Chunk]) -> Step:
        index = prepare_step(self.kv, [(chunk.lease, chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks])
        token_ids = np.concatenate([chunk.tokens for chunk in chunks])
        inputs = np.stack([token_ids, index.positions.numpy(), index.slot_mapping.numpy()])
        ends = index.cu_seqlens_q.tolist()[1:]
        logit_rows = [row for chunk, end in zip(chunks, ends) for row in range(end - chunk.logit_rows, end)]
        last_rows = [end - 1 for chunk, end in zip(chunks, ends) if not chunk.logit_rows]
        return Step(torch.from_numpy(inputs), index.batch, torch.tensor(logit_rows + last_rows, device="cpu"))


def _pad(inputs: Tensor, size: int) -> Tensor:
    """Padding is token 0 at position 0, and is written to no slot."""
    padded = torch.tensor([[0], [0], [-1]]).repeat(1, size)
    padded[:, : inputs.shape[1]] = inputs
    return padded
