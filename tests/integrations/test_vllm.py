"""The back end inside vLLM's own attention layer, with its config, metadata and cache layouts."""

import ast
import dataclasses
import inspect
import os
import pickle
import re
import subprocess
import sys
from importlib.resources import files
from itertools import chain
from unittest import mock

import pretend_cuda
import pytest
import torch
from attention_tools import assert_same_bits
from cards import captured, never_waits
from test_flash_attn import FORMAT, use_backend
from test_step_plans import INVALID, PLANNING, fresh_slots, planning_launches, subset, times
from test_transformers import make_model
from tiny_llama import SMOL_LM
from transformers import AutoModelForCausalLM

from prefixattn import reference
from prefixattn.bench.batches import RequestSpec, make_inputs, own
from prefixattn.integrations import flash_attn
from prefixattn.integrations.vllm import register
from prefixattn.ops.checks import limits

pytestmark = pytest.mark.vllm
REQUESTS = [own(140, 5), own(0, 19), own(33, 1)]
PADDING = 3


@pytest.fixture(scope="module")
def config(device):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig

    config = VllmConfig(device_config=DeviceConfig(device.type))
    config.model_config = ModelConfig(SMOL_LM, skip_tokenizer_init=True)
    return config


@pytest.fixture
def make_layer(config, device):
    from vllm.config import CacheConfig, set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    def make(cache_dtype="auto", **options):
        options = {"prefix": "layers.0", "cache_config": CacheConfig(cache_dtype=cache_dtype), **options}
        config.compilation_config.static_forward_context.pop(options["prefix"], None)
        with set_current_vllm_config(config), set_default_torch_dtype(FORMAT.dtype), device:
            return Attention(4, 64, 0.2, num_kv_heads=2, attn_backend=register().get_class(), **options)

    return make


def bind_cache(layer, inputs, layout="LBHNC"):
    """The keys and values of `inputs` in one of vLLM's layouts, beside another layer's."""
    from vllm.v1.kv_cache_interface import KVCacheLayout

    pages = torch.cat([x.view(layer.kv_cache_torch_dtype) for x in (inputs.k_cache, inputs.v_cache)], 3).transpose(1, 2)
    order = KVCacheLayout[layout].stride_order
    layers = torch.empty_permuted((2, *pages.shape), order, dtype=pages.dtype, device=pages.device)
    layer.kv_cache = layers[1].copy_(pages)


def step(config, layer, inputs, k, v, causal=True, between=lambda builder, metadata, common: None):
    """One forward pass, padded as for a CUDA graph: an idle request, and rows that belong to none."""
    from vllm.forward_context import set_forward_context
    from vllm.v1.attention.backend import CommonAttentionMetadata

    pad, slots = torch.nn.functional.pad, fresh_slots(inputs)
    starts = torch.cat([inputs.cu_seqlens_q, inputs.cu_seqlens_q[-1:]])
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts.cpu(),
        seq_lens=pad(inputs.seqused_k, (0, 1)),
        num_reqs=len(starts) - 1,
        num_actual_tokens=len(slots) + 1,
        max_query_len=max(inputs.fresh),
        max_seq_len=max(inputs.keys),
        block_table_tensor=pad(inputs.block_table, (0, 2, 0, 1)),
        slot_mapping=pad(slots, (0, 1), value=-1),
        seq_lens_cpu_upper_bound=pad(inputs.seqused_k, (0, 1)).cpu(),
        causal=causal,
    )
    builder = layer.attn_backend.get_builder_cls()(None, [layer.layer_name], config, slots.device)
    metadata = builder.build(0, common)
    between(builder, metadata, common)
    qkv = pad(torch.cat([x.flatten(1) for x in (inputs.q, k, v)], 1), (0, 0, 0, PADDING), value=torch.nan)
    with set_forward_context(
        {layer.layer_name: metadata}, config, slot_mapping={layer.layer_name: common.slot_mapping}
    ):
        return layer(*qkv.split([256, 128, 128], 1)).view(-1, 4, 64)[:-PADDING]


def fresh_rows(inputs):
    return torch.randn(2, len(inputs.q), 2, 64, dtype=FORMAT.dtype, device=inputs.q.device)


def assert_matches_reference(config, layer, inputs, scales=None, **options):
    k, v = fresh_rows(inputs)
    out = step(config, layer, inputs, k, v, causal=options.get("causal", True))
    reference.write_kv(k, v, inputs.k_cache, inputs.v_cache, fresh_slots(inputs), **scales or {})
    expected = inputs.expected(softmax_scale=0.2, **options, **scales or {})
    assert (out - expected).norm() < torch.finfo(out.dtype).eps * expected.norm()


@pytest.fixture
def inputs(device):
    return make_inputs(REQUESTS, FORMAT, device)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_cache_layout_is_written_and_read_in_place(config, make_layer, inputs, layout):
    bind_cache(layer := make_layer(), inputs, layout)
    assert_matches_reference(config, layer, inputs)
    assert torch.equal(layer.kv_cache.transpose(1, 2), torch.cat([inputs.k_cache, inputs.v_cache], 3))


def test_a_layers_options_reach_the_op(config, make_layer, inputs, device):
    slopes, sinks = [0.5, 0.25, 0.1, 0.01], torch.nn.Parameter(torch.zeros_like(inputs.q[0, :, 0]), requires_grad=False)
    layer = make_layer(per_layer_sliding_window=9, logits_soft_cap=2.0, alibi_slopes=slopes, sinks=sinks)
    sinks.normal_()  # weights are loaded after the layer is built
    bind_cache(layer, inputs)
    per_head = {"sinks": sinks.float(), "alibi_slopes": torch.tensor(slopes, device=device)}
    assert_matches_reference(config, layer, inputs, window=9, softcap=2.0, **per_head)


def test_a_batch_may_be_non_causal_as_a_whole_only(config, make_layer, inputs):
    bind_cache(layer := make_layer(logits_soft_cap=0), inputs)
    assert_matches_reference(config, layer, inputs, causal=False)
    with pytest.raises(NotImplementedError, match="one value of causal"):
        step(config, layer, inputs, *fresh_rows(inputs), causal=torch.tensor([True, False, True, True]))


def test_a_non_causal_batch_is_refused_in_a_layer_with_a_window(config, make_layer, inputs):
    bind_cache(layer := make_layer(per_layer_sliding_window=9), inputs)
    with pytest.raises(NotImplementedError, match="non-causal attention in a layer with a sliding window"):
        step(config, layer, inputs, *fresh_rows(inputs), causal=False)


@pytest.mark.parametrize("k_scale", [0.5, [0.5], [0.5, 0.125]], ids=["tensor", "one", "per_head"])
def test_an_fp8_cache_uses_the_layers_scales(config, make_layer, k_scale, device):
    inputs = make_inputs(REQUESTS, FORMAT._replace(fp8=True), device)
    bind_cache(layer := make_layer("fp8"), inputs)
    layer._k_scale, layer._v_scale = torch.tensor(k_scale, device=device), torch.tensor(4.0, device=device)
    assert_matches_reference(config, layer, inputs, {"k_scale": layer._k_scale, "v_scale": layer._v_scale})


def test_a_layer_that_shares_a_cache_does_not_write_it(config, make_layer, inputs):
    bind_cache(owner := make_layer(), inputs)
    borrower = make_layer(prefix="layers.1", kv_sharing_target_layer_name="layers.0")
    borrower.kv_cache = owner.kv_cache
    assert torch.equal(*(step(config, layer, inputs, *fresh_rows(inputs)) for layer in (owner, borrower)))


def test_a_hit_alone_has_the_bits_of_a_miss_in_a_batch(config, make_layer, backend, device, monkeypatch):
    from prefixattn.integrations import vllm_backend

    use_backend(vllm_backend, backend, monkeypatch)
    inputs = make_inputs([own(20, 1), own(0, 140)], FORMAT, device)
    bind_cache(layer := make_layer(), inputs)
    k, v = fresh_rows(inputs)
    miss = step(config, layer, inputs, k, v)
    for cached in 128, 139:
        hit, rows = inputs.part(1, cached, 140)
        assert torch.equal(step(config, layer, hit, k[rows], v[rows]), miss[rows])


def test_a_draft_step_plans_again_from_the_buffers_and_another_batchs_plan_is_never_used(config, make_layer, inputs):
    def shorten(builder, metadata, common):
        common.seq_lens[0] -= 3
        builder.update_draft_decode_metadata(metadata)

    def build_another(builder, metadata, common):
        builder.build(0, dataclasses.replace(common, seq_lens=common.seq_lens.clamp(max=20)))

    bind_cache(layer := make_layer(), inputs)
    k, v = fresh_rows(inputs)
    assert torch.equal(step(config, layer, inputs, k, v, between=build_another), step(config, layer, inputs, k, v))
    reference.write_kv(k, v, inputs.k_cache, inputs.v_cache, fresh_slots(inputs))
    expected = dataclasses.replace(inputs, keys=[142, 19, 34]).attend(softmax_scale=0.2)
    assert torch.equal(step(config, layer, inputs, k, v, between=shorten), expected)


class Runner:
    """Layers in KV-cache groups, and buffers of 4 requests and 6 tokens, as vLLM's model runner has for its graphs."""

    def __init__(self, config, make_layer, inputs, windows, layers_per_group=1):
        self.config, self.inputs, self.groups = config, inputs, {}
        for group, window in enumerate(windows):
            names = [f"layers.{group * layers_per_group + each}" for each in range(layers_per_group)]
            layers = [make_layer(prefix=name, per_layer_sliding_window=window) for name in names]
            for layer in layers:
                bind_cache(layer, inputs)
            self.groups[register().get_class().get_builder_cls()(None, names, config, inputs.q.device)] = layers
        self.starts, self.keys = inputs.seqused_k.new_zeros(5), inputs.seqused_k.new_zeros(4)
        self.table = inputs.block_table.new_zeros(4, inputs.block_table.shape[1])
        self.slots, self.qkv = self.keys.new_full([6], -1, dtype=torch.int64), inputs.q.new_zeros(6, 512)

    def load(self, batch):
        """The fresh keys and values leave the caches, so that the step has to write them."""
        requests, tokens, slots = len(batch.keys), len(batch.q), fresh_slots(batch)
        self.starts.fill_(tokens)[: requests + 1] = batch.cu_seqlens_q
        self.keys.zero_()[:requests], self.table[:requests] = batch.seqused_k, batch.block_table
        self.slots.fill_(-1)[:tokens] = slots
        k, v = (cache.flatten(0, 1)[slots] for cache in (batch.k_cache, batch.v_cache))
        self.qkv[:tokens] = torch.cat([batch.q, k, v], 1).flatten(1)
        for layer in chain(*self.groups.values()):
            layer.kv_cache[slots // 16, :, slots % 16] = 0

    def build(self, longest_query=2):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        common = CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=None,
            seq_lens=self.keys,
            num_reqs=4,
            num_actual_tokens=6,
            max_query_len=longest_query,
            max_seq_len=self.config.model_config.max_model_len,
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            seq_lens_cpu_upper_bound=None,
        )
        built = {builder: builder.build(0, common) for builder in self.groups}
        return {layer.layer_name: built[builder] for builder, layers in self.groups.items() for layer in layers}

    def forward(self, metadata):
        from vllm.forward_context import set_forward_context

        with set_forward_context(metadata, self.config, slot_mapping=dict.fromkeys(metadata, self.slots)):
            return {layer: layer(*self.qkv.split([256, 128, 128], 1)) for layer in chain(*self.groups.values())}


def assert_attends(outputs, batch):
    for layer, out in outputs.items():
        expected = batch.attend(softmax_scale=0.2, window=layer.impl.window)
        assert_same_bits(out[: len(batch.q)].view_as(expected), expected)


@pytest.fixture
def family(device):
    return make_inputs([own(9, 2), RequestSpec([("doc", 600)], 1), RequestSpec([("doc", 600)], 1)], FORMAT, device)


@pytest.mark.gpu
def test_an_eager_step_never_waits(config, make_layer, family):
    runner = Runner(config, make_layer, family, [None, 100])
    for batch in subset(family, [0]), family:
        runner.load(batch)
        with never_waits():
            outputs = runner.forward(runner.build())
        assert_attends(outputs, batch)


@pytest.mark.gpu
def test_each_graph_of_a_dummy_batch_replays_real_ones(config, make_layer, family, device):
    runner, graphs = Runner(config, make_layer, family, [None, 100]), []
    runner.forward(metadata := runner.build())
    for _ in "12":
        with captured(device) as graph:
            graphs.append((graph, runner.forward(metadata)))
    for (graph, outputs), batch in zip(graphs, [subset(family, [2, 0, 1]), subset(family, [1])]):
        runner.load(batch)
        with never_waits():
            runner.build()
            graph.replay()
        assert_attends(outputs, batch)


@pytest.mark.gpu
def test_a_drafts_graph_plans_each_of_its_steps(config, make_layer, family, device):
    """Each step runs a layer of its own, as with several heads of multi-token prediction."""
    runner = Runner(config, make_layer, family, [None], layers_per_group=2)
    ((builder, (first, second)),) = runner.groups.items()
    runner.forward(metadata := runner.build())
    with captured(device) as graph:
        runner.groups[builder] = [first]
        runner.forward(metadata)
        runner.keys[0] -= 1
        builder.update_draft_decode_metadata(metadata[first.layer_name])
        runner.groups[builder] = [second]
        outputs = runner.forward(metadata)
    runner.load(batch := subset(family, [0]))
    graph.replay()
    assert_attends(outputs, dataclasses.replace(batch, keys=[10]))


@pytest.mark.pretend
def test_each_cache_group_is_planned_once_a_step_and_inside_the_graph(config, make_layer, family, device):
    runner = Runner(config, make_layer, family, [*[100] * 5, None], layers_per_group=2)
    runner.forward(runner.build())
    with planning_launches() as before_a_replay:
        metadata = runner.build()
    with planning_launches() as in_the_graph, captured(device):
        runner.forward(metadata)
    assert not before_a_replay and in_the_graph == times(6, PLANNING)


@pytest.mark.pretend
def test_a_bad_batch_fails_an_assertion_unless_only_a_dummy_can_be_that_long(config, make_layer, family):
    runner = Runner(config, make_layer, family, [None])
    runner.forward(runner.build())
    runner.load(subset(family, [0]))
    runner.keys[0] = 16 * runner.table.shape[1] + 1
    with pytest.raises(RuntimeError, match=INVALID):
        runner.forward(runner.build())
    with planning_launches() as launches:
        runner.forward(runner.build(longest_query=config.model_config.max_model_len + 1))
    assert launches == {"schedule": 1}


def test_the_memory_profile_sees_zeros_and_the_workspace(config, make_layer, inputs):
    from vllm.forward_context import set_forward_context

    layer, activities = make_layer(), [torch.profiler.ProfilerActivity.CPU]
    with set_forward_context(None, config), torch.profiler.profile(activities=activities, profile_memory=True) as run:
        out = layer(inputs.q, *fresh_rows(inputs))
    assert not out.any()
    assert max(e.cpu_memory_usage + e.device_memory_usage for e in run.events()) >= limits.WORKSPACE_BYTES


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True}, None),
        ({"use_non_causal": True}, None),  # which says only that some layer of the model is
        ({"head_size": 72, "dtype": torch.float32, "block_size": 544, "sm": 80}, None),
        ({"head_size": 512}, "head_size"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "model of that dtype"),
        ({"kv_cache_dtype": "fp8", "sm": 80}, "sm_89"),
        ({"sm": 75}, "compute capability"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_dcp": True}, "DCP"),
        ({"attn_type": "encoder_only"}, "attention type"),
    ],
)
def test_vllm_accepts_it_as_batch_invariant_and_refuses_what_it_lacks(change, reason):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    wanted = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16, **change}
    capability = DeviceCapability(*divmod(wanted.pop("sm", 90), 10))
    selection = AttentionSelectorConfig(
        **{"has_sliding_window": True} | wanted, has_sink=True, use_batch_invariant=True
    )
    reasons = register().get_class().validate_configuration(device_capability=capability, **selection._asdict())
    assert [reason in found for found in reasons] == ([True] if reason else [])


@pytest.mark.parametrize(("section", "name"), [("model_config", "max_model_len"), ("scheduler_config", "max_num_seqs")])
def test_a_config_past_the_limits_is_refused_at_start(config, section, name, device, monkeypatch):
    monkeypatch.setattr(getattr(config, section), name, 1 << 21)
    with pytest.raises(ValueError, match=name):
        register().get_class().get_builder_cls()(None, [], config, device)


def test_a_layer_that_it_cannot_serve_is_refused(make_layer, inputs):
    with pytest.raises(NotImplementedError, match="attn_type=encoder_only"):
        make_layer(attn_type="encoder_only")
    with pytest.raises(NotImplementedError, match="output_scale"):
        make_layer().impl.forward(None, inputs.q, None, None, None, None, inputs.q, output_scale=torch.ones(1))


def in_new_process(code, *args, planner="auto"):
    """What it prints after "=>", among vLLM's logs."""
    if pretend_cuda.capability():
        pytest.skip("vLLM's own kernels do not run under pretend_cuda")
    if planner == "device":
        code = f"import device_planner_in_servers; {code}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code, *args], text=True, env=environment)
    assert ("planned on the device" in output) == (planner == "device")
    return ast.literal_eval(re.search("=> (.*)", output)[1])


def start_engine(model, **settings):
    """For a new process. With no GPU it borrows vLLM's CPU worker, which otherwise insists on its own attention."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    options = {
        "dtype": "float32",
        "block_size": 16,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
    }
    if not torch.cuda.is_available():
        # An empty list of GPUs makes vLLM keep Triton, whose interpreter runs its bookkeeping kernels.
        os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", VLLM_CPU_OMP_THREADS_BIND="nobind")
        from vllm.platforms.cpu import CpuPlatform

        CpuPlatform.get_attn_backend_cls = classmethod(lambda cls, selected, **_: selected.get_path())
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # compiled into vLLM's CPU build only
        options |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    from vllm import LLM

    options |= {"kv_cache_memory_bytes": 1 << 27, "distributed_executor_backend": "uni", "skip_tokenizer_init": True}
    return LLM(model, attention_backend="PREFIXATTN", enable_prefix_caching=True, **options | settings)


def sample_eight(prompt):
    """Eight seeded samples with sharing and without, and the keys that the fullest step read and would have read."""
    llm = start_engine(SMOL_LM, max_model_len=2200, max_num_seqs=8, max_num_batched_tokens=1024)
    from vllm import SamplingParams

    from prefixattn.integrations.step_plans import StepPlans

    reads, update = [], StepPlans.update

    def record(plans, kinds, *batch):
        update(plans, kinds, *batch)
        if len(batch[1]) == 8:
            reads.extend((plans[kind].keys_read, plans[kind].keys_read_unshared) for kind in kinds)

    def sample():
        (result,) = llm.generate(
            {"prompt_token_ids": prompt}, SamplingParams(n=8, seed=1, max_tokens=3, ignore_eos=True)
        )
        return [list(output.token_ids) for output in result.outputs]

    sample()  # so that the next two start from the same cache
    with mock.patch.object(StepPlans, "update", record):
        shared = sample()
    with (
        mock.patch("prefixattn.integrations.vllm_backend.Builder._fits", return_value=False),
        mock.patch("prefixattn.ops.planning.host.find_sharing", return_value=None),
    ):
        return shared, sample(), reads[-1]


@pytest.mark.parametrize("planner", ["auto", "device"])
def test_eight_samples_read_their_prompt_once_and_keep_their_tokens(planner):
    prompt = torch.randint(3, 1000, (2050,)).tolist()
    shared, unshared, (read, read_unshared) = in_new_process(
        f"import test_vllm; print('=>', test_vllm.sample_eight({prompt}))", planner=planner
    )
    assert shared == unshared and len(set(map(tuple, shared))) > 1
    assert read < 2048 + 8 * 256 and read_unshared > 8 * 2048


def serve_twice(model, prompts, **settings):
    llm = start_engine(model, **settings)
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    results = [result for _ in "12" for result in llm.generate([{"prompt_token_ids": p} for p in prompts], greedy)]
    (names,) = llm.apply_model(lambda model: {m.backend.name for m in model.modules() if hasattr(m, "impl")})
    return names, [result.num_cached_tokens for result in results], [result.outputs[0].token_ids for result in results]


@pytest.mark.parametrize(("model", "planner"), [(SMOL_LM, "auto"), ("gemma2", "auto"), ("gemma2", "device")])
def test_vllms_engine_generates_the_tokens_of_transformers_on_a_miss_and_a_hit(model, planner, tmp_path):
    if model == "gemma2":
        make_model(model, sliding_window=20).save_pretrained(model := str(tmp_path))
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (5, 70)]
    code = f"import test_vllm; print('=>', test_vllm.serve_twice({model!r}, {prompts}))"
    names, cached, generated = in_new_process(code, planner=planner)
    eager = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager", dtype=torch.float32)
    greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert (names, cached) == ({"PREFIXATTN"}, [0, 0, 0, 64])
    assert generated == 2 * [eager.generate(torch.tensor([p]), **greedy)[0, -6:].tolist() for p in prompts]


@pytest.mark.parametrize("numba", ["", "1"], ids=["cpu", "torch"])
def test_it_runs_in_vllms_batch_invariant_mode(numba, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("NUMBA_DISABLE_JIT", numba or "0")
    make_model("gemma2", sliding_window=20).save_pretrained(tmp_path)
    _, cached, (miss, hit) = in_new_process(
        f"import test_vllm; print('=>', test_vllm.serve_twice({str(tmp_path)!r}, [[*range(3, 43)]]))"
    )
    assert cached == [0, 32] and miss == hit


def test_speculative_decoding_gives_the_same_tokens():
    prompts, drafts = [[5, 6, 7, 8] * 6], {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    code = "import test_vllm; print('=>', test_vllm.serve_twice({!r}, {}, speculative_config={}))"
    if not torch.cuda.is_available():
        code = f"import kernels_on_cpu; {code}"  # vLLM's drafting kernel needs the mended interpreter
    plain = in_new_process(code.format(SMOL_LM, prompts, None))
    for planner in "auto", "device":
        assert in_new_process(code.format(SMOL_LM, prompts, drafts), planner=planner) == plain


def serve_with_dflash(model, draft, prompts):
    """What `serve_twice` gives, and the window and the causality of each kind of layer that was planned."""
    from prefixattn.integrations.step_plans import StepPlans

    if not torch.cuda.is_available():
        # The draft calls these two compiled kernels directly. Poor ones only make its guesses poor.
        torch.ops._C.rms_norm = lambda out, x, weight, eps: out.copy_(torch.rms_norm(x, x.shape[-1:], eps=eps))
        torch.ops._C.rotary_embedding = lambda *_: None
    drafts = {"method": "dflash", "model": draft, "num_speculative_tokens": 3, "attention_backend": "PREFIXATTN"}
    drafts["draft_load_config"] = {"load_format": "dummy"}
    with mock.patch.object(StepPlans, "update", autospec=True, side_effect=StepPlans.update) as update:
        served = serve_twice(model, prompts, speculative_config=drafts)
    return served, {(kind.window, kind.causal) for call in update.call_args_list for kind in call.args[1]}


def test_a_dflash_draft_with_causal_windows_runs_and_changes_no_token(tmp_path):
    model, prompt = make_model("qwen3", sliding_window=None, use_sliding_window=False), [*range(3, 43)]
    model.save_pretrained(tmp_path / "model")
    draft = {"architectures": ["DFlashDraftModel"], "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]}}
    draft |= {"use_sliding_window": True, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    type(model.config).from_dict(model.config.to_dict() | draft).save_pretrained(tmp_path / "draft")
    arguments = str(tmp_path / "model"), str(tmp_path / "draft"), [prompt]
    code = f"import test_vllm; print('=>', test_vllm.serve_with_dflash{arguments})"
    (_, _, generated), kinds = in_new_process(code, planner="device")
    greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert kinds == {(None, True), (20, True), (None, False)}
    assert generated == 2 * [model.generate(torch.tensor([prompt]), **greedy)[0, -6:].tolist()]


def test_installing_is_enough_for_vllm_to_know_the_name():
    code = """
from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins
load_general_plugins()
print("=>", repr(AttentionConfig(backend="prefixattn").backend.get_class().get_name()))
"""
    assert in_new_process(code) == "PREFIXATTN"


def test_a_spawned_engine_can_unpickle_the_choice_before_it_loads_plugins():
    from vllm.config import AttentionConfig

    code = "import pickle, sys; print('=>', repr(pickle.loads(bytes.fromhex(sys.argv[1])).backend.name))"
    assert in_new_process(code, pickle.dumps(AttentionConfig(backend=register())).hex()) == "PREFIXATTN"


def test_varlen_has_the_arguments_and_defaults_of_vllms_own():
    """From its source, because importing it needs its compiled kernels."""

    module = ast.parse((files("vllm") / "vllm_flash_attn/flash_attn_interface.py").read_text())
    theirs = next(node.args for node in module.body if getattr(node, "name", "") == "flash_attn_varlen_func")
    ours = flash_attn.flash_attn_varlen_func
    assert list(inspect.signature(ours).parameters)[:-1] == [argument.arg for argument in theirs.args]
    defaults = [ast.unparse(default).replace("DEFAULT_FA_VERSION", "2") for default in theirs.defaults]
    assert list(map(repr, ours.__defaults__)) == defaults
