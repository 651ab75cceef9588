import copy
import inspect
import subprocess
import sys
from itertools import pairwise
from unittest import mock

import compile_report
import pytest
import torch
import transformers
from cards import count_waits, never_waits
from test_flash_attn import use_backend
from tiny_llama import smol_lm
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache, masking_utils

from prefixattn.integrations import transformers as adapter

adapter.register()

WINDOW = 6
SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
# Large weights make attention sharp, so that one wrong key shows.
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
FAMILIES = {
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {},
    "qwen3": {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    # These two make a mask that none of their layers uses.
    "gemma3_text": {"sliding_window": WINDOW},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
CACHES = {
    "dynamic": lambda model: DynamicCache(config=model.config),
    "keeps_all": lambda model: DynamicCache(),
    "static": lambda model: StaticCache(config=model.config, max_cache_len=300),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def make_model(family, device="cpu", kind=AutoModelForCausalLM, dtype=torch.float32, **settings):
    config = AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | settings)
    return kind.from_config(config, attn_implementation="prefixattn", dtype=dtype).to(device).eval()


def with_cache(model, ids, cache, **inputs):
    """A machine with a card may have transformers 5.17, which has another name for `cache` and ignores that one."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return model(ids, **inputs, **{name: cache})


def eager(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    return twin


def batch(length, *spans, device="cpu"):
    """Random tokens, real within each request's span."""
    columns = torch.arange(length)
    mask = torch.stack([(columns >= start) & (columns < end) for start, end in spans]).long()
    return {"input_ids": torch.randint(3, 64, mask.shape).to(device), "attention_mask": mask.to(device)}


def assert_close(actual, expected, layers=2):
    """A layer has about ten float32 sums of up to a thousand terms, whose roundings add in quadrature."""
    assert (actual - expected).norm() < torch.finfo(torch.float32).eps * (1e4 * layers) ** 0.5 * expected.norm()


def assert_generates_like(model, twin, inputs, layers=2, **options):
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "disable_compile": True, **options}
    ours, theirs = (
        m.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options) for m in (model, twin)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), layers)


@pytest.mark.parametrize("family", FAMILIES)
def test_real_tokens_match_eager_however_they_are_padded(family, device):
    model, inputs = make_model(family, device), batch(20, (0, 20), (7, 20), (0, 11), (3, 4), (0, 0), device=device)
    real, logits = inputs["attention_mask"].bool(), model(**inputs).logits
    assert_close(logits[real], eager(model)(**inputs).logits[real])
    assert logits.isfinite().all()
    assert_close(model(inputs["input_ids"], use_cache=False).logits, eager(model)(inputs["input_ids"]).logits)


@pytest.mark.parametrize("spans", [[(0, 4)], [(0, 9), (7, 9)]], ids=["alone", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches_eager_past_the_window(family, cache, spans, device):
    model, inputs = make_model(family, device), batch(spans[0][1], *spans, device=device)
    assert_generates_like(model, eager(model), inputs, cache_implementation=cache)


def test_beam_search_matches_eager(device):
    model = make_model("gemma2", device)
    assert_generates_like(model, eager(model), batch(9, (0, 9), (4, 9), device=device), num_beams=2)


def in_steps(forward, inputs, cache, edges):
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    return torch.cat([forward(ids[:, a:b], mask[:, :b], cache, a, b) for a, b in pairwise(edges)], 1)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_a_reused_cache_matches_eager_in_one_pass(family, cache, device):
    model, inputs = make_model(family, device), batch(24, (0, 24), (5, 24), (0, 13), device=device)

    def forward(ids, mask, cache, *_):
        return with_cache(model, ids, cache, attention_mask=mask).logits

    logits, real = in_steps(forward, inputs, CACHES[cache](model), (0, 3, 4, 12, 15, 16, 24)), inputs["attention_mask"]
    assert_close(logits[real.bool()], eager(model)(**inputs).logits[real.bool()])


def test_smollm2_generates_what_eager_does(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_lm(), padding_side="left")
    model, twin = (
        AutoModelForCausalLM.from_pretrained(smol_lm(), attn_implementation=name, dtype=torch.float32).to(device)
        for name in ("prefixattn", "eager")
    )
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt").to(device)
    assert_generates_like(model, twin, inputs, model.config.num_hidden_layers, max_new_tokens=4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_attention_keeps_its_bits_past_the_window_and_beside_padding(cache, backend, device, monkeypatch):
    """The host's matmuls promise nothing, so queries, keys and values are fixed, and go through its cache and mask."""
    use_backend(adapter.attention, backend, monkeypatch)
    model = make_model("mistral", device, sliding_window=70, num_hidden_layers=1)
    attend = transformers.AttentionInterface()["prefixattn"]
    qkv = torch.randn(1, 4, 150, 64, dtype=torch.bfloat16, device=device)

    def run(padding, *edges):
        padded = torch.nn.functional.pad(qkv, (0, 0, padding, 0), value=torch.nan)

        def forward(ids, mask, cache, start, end):
            q, k, v = padded[:, :, start:end].split([2, 1, 1], 1)
            mask = masking_utils.create_sliding_window_causal_mask(model.config, q[:, 0], mask, cache)
            return attend(None, q, *cache.update(k, v, 0), mask)[0]

        inputs = batch(150 + padding, (padding, 150 + padding), device=device)
        return in_steps(forward, inputs, CACHES[cache](model), (0, *edges, 150 + padding))[:, padding:]

    miss = run(0)
    assert torch.equal(run(0, 131, 149), miss)
    assert torch.equal(run(21, 140), miss)


def test_bidirectional_and_cross_attention_match_eager(device):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}
    model = make_model("bart", device, AutoModel, encoder_ffn_dim=32, decoder_ffn_dim=32, **sizes)
    inputs = batch(9, (0, 9), (0, 4), (2, 7), device=device)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :5]
    assert_close(model(**inputs).last_hidden_state, eager(model)(**inputs).last_hidden_state)


def test_a_layer_with_no_mask_matches_eager(device):
    model = make_model("clip_vision_model", device, AutoModel, image_size=8, patch_size=2)
    pixels = torch.randn(2, 3, 8, 8, device=device)
    assert_close(model(pixels).last_hidden_state, eager(model)(pixels).last_hidden_state)


def test_a_static_cache_decodes_in_one_compiled_graph(device):
    model, graphs = make_model("qwen2", device, num_hidden_layers=1), []
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g.forward)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    with mock.patch.object(twin := eager(model), "_valid_auto_compile_criteria", return_value=False):
        assert_generates_like(model, twin, batch(5, (0, 5), (2, 5), device=device), **options)
    assert len(graphs) == 1


def test_a_compiled_forward_pass_still_checks_its_mask():
    model, inputs = make_model("mistral", num_hidden_layers=1), batch(9, (0, 9), (3, 9))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(**inputs).logits, model(**inputs).logits)
    inputs["attention_mask"][0, 4] = 0
    with pytest.raises(RuntimeError, match="padding between real tokens"):
        compiled(**inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("cache", "waits"), [("dynamic", 1), ("static", 2)])
def test_only_a_mask_makes_a_pass_wait_and_not_in_each_layer(cache, waits, device):
    model, inputs = make_model("qwen2", device), batch(9, (0, 9), (3, 9), device=device)
    ids, mask = inputs.values()
    with never_waits():
        model(ids)
    counts = []
    for first, last in ({}, {}), ({"attention_mask": mask[:, :-1]}, {"attention_mask": mask}):
        with_cache(model, ids[:, :-1], past := CACHES[cache](model), **first)
        with count_waits() as found:
            with_cache(model, ids[:, -1:], past, **last)
        counts.append(len(found))
    assert counts == [0, waits]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_takes_inputs_that_are_on_the_host(cache, device):
    model = make_model("qwen3", device)
    assert_generates_like(model, eager(model), batch(9, (0, 9), (4, 9)), cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_that_share_keys_match_eager(cache, device):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    sizes = {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64}
    model = make_model("gemma4_text", device, num_hidden_layers=4, sliding_window=WINDOW, **layers, **sizes)
    inputs = batch(9, (0, 9), (4, 9), device=device)
    assert_generates_like(model, eager(model), inputs, layers=4, cache_implementation=cache)
    inputs = batch(9, (0, 9), (7, 9), (0, 7), (0, 3), device=device)
    last, real = model(**inputs, logits_to_keep=4).logits, inputs["attention_mask"][:, -4:].bool()
    assert_close(last[real], eager(model)(**inputs).logits[:, -4:][real], layers=4)


def compilations_while_generating():
    model, counts = make_model("mistral", dtype=torch.bfloat16, num_hidden_layers=1, sliding_window=20), []
    use_backend(adapter.attention, "triton", pytest.MonkeyPatch())
    with compile_report.target(80) as reports:
        for inputs, new_tokens in (batch(3, (0, 3)), 1), (batch(1, (0, 1)), 34), (batch(17, (0, 17), (5, 17)), 8):
            model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, eos_token_id=None)
            counts.append(len(reports))
    return counts


@pytest.mark.compiler
@pytest.mark.slow
def test_a_growing_cache_compiles_nothing_new():
    first, *later = compilations_while_generating()
    assert first > 0
    assert later == [first, first]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 0, 1]])}, "padding between real tokens"),
        ({"attention_mask": torch.ones(1, 3)}, "shorter than the cached plus the fresh"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, "custom attention_mask"),
        ({"attention_mask": torch.ones(1, 4, 4)}, r"not \[batch, tokens\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4]), "cu_seq_lens_k": torch.tensor([0, 1, 4])}, "cu_seq_lens_k"),
        ({"position_bias": torch.zeros(1, 4, 4, 4)}, "position_bias"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "two-sided window"),
    ],
)
def test_what_cannot_be_expressed_is_refused(arguments, message):
    with pytest.raises(NotImplementedError, match=message):
        make_model("mistral", sliding_window=2)(torch.ones(1, 4, dtype=torch.long), **arguments)


def test_an_overlay_is_refused_if_it_changes_the_mask():
    config = make_model("mistral", attention_chunk_size=4).config

    def make(kind, tokens, **overlay):
        return getattr(masking_utils, f"create_{kind}_mask")(config, torch.empty(1, tokens, 0), None, None, **overlay)

    assert make("chunked_causal", 4).seqused_k == 4
    assert make("chunked_causal", 5).cu_seqlens_q.tolist() == [0, 4, 5]
    assert make("causal", 3, block_sequence_ids=torch.tensor([[-1, -1, -1]])).seqused_k == 3
    for kind, overlay in [
        ("causal", {"block_sequence_ids": torch.tensor([[-1, 0, 0, -1, -1]])}),
        ("causal", {"or_mask_function": lambda b, h, q, k: k == 1}),
        ("causal", {"and_mask_function": masking_utils.sliding_window_overlay(2)}),
        ("sliding_window_causal", {"and_mask_function": lambda b, h, q, k: k != 1}),
    ]:
        with pytest.raises(NotImplementedError, match="cannot express this mask"):
            make(kind, 5, **overlay)


def test_a_cache_that_drops_visible_keys_is_refused():
    model, ids = make_model("qwen2"), torch.ones(1, 8, dtype=torch.long)
    cache = DynamicCache(config=make_model("mistral").config)
    with_cache(model, ids, cache)
    with pytest.raises(NotImplementedError, match="dropped keys"):
        with_cache(model, ids, cache)


def test_dropout_mixed_dtypes_and_gradients_of_a_soft_cap_are_refused():
    model, ids = make_model("qwen2", attention_dropout=0.1), torch.ones(1, 4, dtype=torch.long)
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="a soft cap or sinks, with gradients"):
        make_model("gemma2")(ids)
    q, k, v = torch.randn(3, 1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match="autocast"):
        transformers.AttentionInterface()["prefixattn"](torch.nn.Module(), q, k, v.bfloat16(), None)
    with pytest.raises(NotImplementedError, match=r"dropout=0.1 \(model.eval"):
        model.train()(ids)


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its autocast leaves attention one dtype")
def test_a_model_under_autocast_is_refused():
    with torch.autocast("cpu"), pytest.raises(NotImplementedError, match="autocast"):
        make_model("qwen2")(torch.ones(1, 4, dtype=torch.long))


def test_importing_an_adapter_imports_no_host():
    imports = "import sys; from prefixattn.integrations import flash_attn, transformers, vllm"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; assert not {{'transformers', 'vllm'}} & set(sys.modules)"], check=True
    )


@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm", "gpt_neo"])
def test_a_model_with_attention_of_its_own_is_refused_by_name(kind):
    with (
        torch.device("meta"),
        pytest.raises(NotImplementedError, match=r'\w+ForCausalLM has .* use attn_impl\w+="eager"'),
    ):
        AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind), attn_implementation="prefixattn")


def test_a_layer_with_no_mask_and_no_is_causal_sees_every_key():
    q, k, v = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), torch.randn(1, 2, 5, 8)
    out, _ = transformers.AttentionInterface()["prefixattn"](torch.nn.Module(), q, k, v, None)
    torch.testing.assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, v))
