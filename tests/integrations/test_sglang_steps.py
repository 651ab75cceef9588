"""The back end over SGLang's own pools, layers and batches: its steps, its CUDA graphs, and what it refuses."""

import contextlib
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pretend_cuda
import pytest
import torch
from attention_tools import assert_same_bits
from cards import captured, never_waits
from test_step_plans import INVALID, PLANNING, fresh_slots, planning_launches, subset, times

from prefixattn.bench.batches import Format, RequestSpec, make_inputs, own

pytestmark = pytest.mark.sglang
CONTEXT, WINDOWS = 640, (None, 100, 100)


@pytest.fixture(autouse=True)
def settings():
    """SGLang's settings, at their defaults. On a pretend GPU it must not look for its own compiled kernels."""
    no_gpu = mock.patch("torch.cuda.is_available", lambda: False)
    with no_gpu if pretend_cuda.capability() else contextlib.nullcontext():
        from sglang.srt import runtime_context
        from sglang.srt.mem_cache import swa_memory_pool  # noqa: F401
        from sglang.srt.model_executor import forward_batch_info  # noqa: F401

        from prefixattn.integrations import sglang_backend  # noqa: F401

        override = runtime_context.get_context().override_server_args()
        override.install()
    yield runtime_context
    override.restore()


@pytest.fixture
def inputs(device):
    requests = [own(9, 1), RequestSpec([("doc", 600)], 1), RequestSpec([("doc", 600)], 1), own(20, 3)]
    return make_inputs(requests, Format(4, 1, 64), device)


def make_runner(inputs, **changes):
    """What the back end reads of a ModelRunner. The window's pool has the pages in the opposite order."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    device, dtype, size = inputs.q.device, inputs.q.dtype, 16 * len(inputs.k_cache)
    pool = SWAKVPool(size, size, 16, dtype, 1, 64, [1, 2], [0], device, enable_alt_stream=False)
    mapping = torch.arange(size, device=device).view(-1, 16).flip(0).flatten()
    pool.register_mapping(torch.nn.functional.pad(mapping, (0, 1), value=-1))
    rows = ReqToTokenPool(8, CONTEXT, device, enable_memory_saver=False)
    pools = {"req_to_token": rows.req_to_token, "token_to_kv_pool_allocator": None, "token_to_kv_pool": pool}
    layers = [RadixAttention(4, 64, 0.2, 1, i, sliding_window_size=w and w - 1) for i, w in enumerate(WINDOWS)]
    runner = SimpleNamespace(
        model=torch.nn.ModuleList(layers),
        model_config=SimpleNamespace(context_len=CONTEXT),
        token_to_kv_pool=pool,
        req_to_token_pool=rows,
        runner_ids=RunnerIds(**pools, page_size=16, device=device),
        spec_algorithm=SpeculativeAlgorithm.NONE,
        page_size=16,
        dtype=dtype,
        kv_cache_dtype=dtype,
        max_running_requests=8,
        use_mla_backend=False,
        prefill_aware_swa=False,
    )
    return SimpleNamespace(**vars(runner) | changes)


class Server:
    """Its buffers are padded to 4 requests, as for a graph. A request of padding has one key, in row 0."""

    def __init__(self, inputs):
        from prefixattn.integrations.sglang_backend import Backend

        self.runner = make_runner(inputs)
        self.backend, self.mapping = Backend(self.runner), self.runner.token_to_kv_pool.full_to_swa_index_mapping
        self.backend.init_cuda_graph_state(4, 4)
        self.rows, self.slots = (torch.zeros(size, dtype=torch.int64, device=inputs.q.device) for size in (4, 6))
        self.keys, self.qkv = torch.ones_like(self.rows), inputs.q.new_zeros(6, 6, 64)

    def load(self, batch, padded=False):
        """The pools get the batch's cached keys and values, and the step has to write the fresh ones."""
        requests, tokens, slots = len(batch.keys), len(batch.q), fresh_slots(batch)
        each_slot = (16 * batch.block_table[:, :, None] + torch.arange(16, device=slots.device)).flatten(1)
        self.runner.req_to_token_pool.req_to_token[1 : requests + 1, : each_slot.shape[1]] = each_slot.clamp(min=0)
        self.rows.zero_()[:requests] = torch.arange(1, requests + 1, device=slots.device)
        self.keys.fill_(1)[:requests], self.slots.fill_(-1)[:tokens] = batch.seqused_k, slots
        caches = [cache.flatten(0, 1) for cache in (batch.k_cache, batch.v_cache)]
        self.qkv[:tokens] = torch.cat([batch.q, *(cache[slots] for cache in caches)], 1)
        for layer, window in enumerate(WINDOWS):
            for buffer, cache in zip(self.backend.kv_layers.read(layer).kv(), caches):
                buffer[self.mapping[:-1] if window else slice(len(cache))] = cache.index_fill(0, slots, 0)
        padding = (4 - requests) * padded
        return self.forward_batch(batch.fresh + [1] * padding, batch.keys + [1] * padding)

    def forward_batch(self, fresh, keys):
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

        return ForwardBatch(
            forward_mode=ForwardMode.DECODE if max(fresh) == 1 else ForwardMode.EXTEND,
            batch_size=len(keys),
            input_ids=self.slots[: sum(fresh)],
            req_pool_indices=self.rows[: len(keys)],
            seq_lens=self.keys[: len(keys)],
            seq_lens_cpu=torch.tensor(keys),
            seq_lens_sum=sum(keys),
            out_cache_loc=self.slots[: sum(fresh)],
            extend_seq_lens=torch.tensor(fresh, device=self.slots.device),
        )

    def forward(self, step):
        qkv = self.qkv[: len(step.input_ids)].split([4, 1, 1], 1)
        return [self.backend.forward(*qkv, layer, step) for layer in self.runner.model]

    def capture(self, device):
        """In SGLang's order. The second graph is what follows its mark that shared tables have been read."""
        dummy = self.forward_batch([1] * 4, [1] * 4)
        self.backend.init_forward_metadata_out_graph(dummy, in_capture=True)
        self.backend.init_forward_metadata_in_graph(dummy)
        self.forward(dummy)
        with captured(device) as before_the_mark:
            self.backend.init_forward_metadata_in_graph(dummy)
        with captured(device) as after_the_mark:
            outputs = self.forward(dummy)
        return before_the_mark, after_the_mark, outputs

    @contextlib.contextmanager
    def mapping_rewritten(self):
        kept = self.mapping.clone()
        self.mapping.zero_()
        yield
        self.mapping.copy_(kept)


def assert_attends(outputs, batch):
    expected = {window: batch.attend(softmax_scale=0.2, window=window).flatten(1) for window in set(WINDOWS)}
    for out, window in zip(outputs, WINDOWS, strict=True):
        assert_same_bits(out[: len(batch.q)], expected[window])


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[1, 3, 2], [0, 1]], ids=["prefill", "decode"])
def test_an_eager_step_never_waits_and_reads_the_windows_mapping_only_at_its_start(requests, inputs):
    server = Server(inputs)
    step = server.load(batch := subset(inputs, requests))
    with never_waits():
        server.backend.init_forward_metadata(step)
        with server.mapping_rewritten():
            outputs = server.forward(step)
    assert_attends(outputs, batch)


@pytest.mark.gpu
def test_a_graph_of_a_dummy_batch_replays_real_ones_while_the_scheduler_rewrites_the_mapping(inputs, device):
    server = Server(inputs)
    before_the_mark, after_the_mark, outputs = server.capture(device)
    for batch in subset(inputs, [2, 0, 1]), subset(inputs, [0]):
        server.backend.init_forward_metadata(server.load(subset(inputs, [3])))  # a prefill comes between
        step = server.load(batch, padded=True)
        with never_waits():
            server.backend.init_forward_metadata_out_graph(step)
            before_the_mark.replay()
            with server.mapping_rewritten():
                after_the_mark.replay()
        assert_attends(outputs, batch)


@pytest.mark.pretend
def test_a_step_plans_once_for_each_window(inputs, device):
    server = Server(inputs)
    server.capture(device)
    with planning_launches() as eager:
        server.backend.init_forward_metadata(step := server.load(subset(inputs, [3])))
        server.forward(step)
    with planning_launches() as before_a_replay:
        server.backend.init_forward_metadata_out_graph(server.load(subset(inputs, [0]), padded=True))
    assert eager == times(2, PLANNING + Counter(check_batch=1)) and before_a_replay == times(2, PLANNING)


@pytest.mark.pretend
def test_a_page_outside_the_pool_fails_an_assertion(inputs, device):
    server = Server(inputs)
    _, graph, _ = server.capture(device)
    step = server.load(subset(inputs, [0]), padded=True)
    server.mapping.fill_(10**6)
    server.backend.init_forward_metadata_out_graph(step)
    with pytest.raises(RuntimeError, match=INVALID):
        graph.replay()


def test_a_dummy_batch_that_overruns_the_table_gives_zeros(inputs):
    server = Server(inputs)
    server.keys.fill_(CONTEXT + 1)
    server.backend.init_forward_metadata(step := server.forward_batch([6], [CONTEXT + 1]))
    assert not any(out.any() for out in server.forward(step))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_running_requests": 8192}, "--max-running-requests"),
        ({"prefill_aware_swa": True}, "keeps the prompt in view"),
        ({"kv_cache_dtype": torch.float8_e5m2}, "float8_e5m2"),
        ({"SGLANG_USE_HND_KVCACHE": "1"}, "SGLANG_USE_HND_KVCACHE"),
        ({"tp_size": 2, "attn_cp_size": 2}, "prefill context parallelism"),
        ({"tp_size": 2, "dcp_size": 2}, "decode context parallelism"),
        ({"dllm_algorithm": "LowConfidence"}, "diffusion"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_it_cannot_serve_is_refused_at_the_start(changes, cause, inputs, settings, monkeypatch):
    from prefixattn.integrations.sglang_backend import Backend

    monkeypatch.setenv("SGLANG_USE_HND_KVCACHE", changes.get("SGLANG_USE_HND_KVCACHE", "0"))
    runner = make_runner(inputs, **changes)
    arguments = {name: value for name, value in changes.items() if name.endswith(("_size", "_algorithm"))}
    override = settings.get_context().override_server_args(**arguments)
    with override, pytest.raises((NotImplementedError, ValueError), match=cause):
        Backend(runner)
