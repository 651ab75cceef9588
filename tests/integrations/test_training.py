"""Gradients through the adapters, and `make_exact`."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pretend_cuda
import pytest
import torch
from attention_tools import assert_same_bits, gradients, packed
from test_transformers import assert_close, batch, eager, make_model, with_cache
from tiny_llama import save_checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from prefixattn import ops
from prefixattn.integrations import flash_attn, torch_varlen
from prefixattn.integrations.transformers import make_exact

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has no float32 backward")


def test_the_packed_calls_have_the_ops_gradients(device):
    qkv, starts = packed([9, 30], device)
    batch, window = (starts, starts.clone(), 30, 30), {"window_size": (7, 0)}
    expected = gradients(lambda *qkv: ops.varlen_attention(*qkv, starts, window=8), qkv)
    for call in (
        lambda *qkv: torch_varlen.varlen_attn(*qkv, *batch, enable_gqa=True, **window),
        lambda *qkv: flash_attn.v2.flash_attn_varlen_func(*qkv, *batch, causal=True, **window),
        lambda *qkv: flash_attn.v3.flash_attn_varlen_func(*qkv, *batch, causal=True, **window),
    ):
        for actual, wanted in zip(gradients(call, qkv), expected):
            assert_same_bits(actual, wanted)
    with pytest.raises(NotImplementedError, match="softcap has no backward pass"):
        gradients(lambda *qkv: flash_attn.v2.flash_attn_varlen_func(*qkv, *batch, softcap=5.0), qkv)


def test_varlen_attn_out_writes_the_same_bits(device):
    (q, k, v), starts = packed([9, 30], device)
    out, options = torch.empty_like(q), {"window_size": (-1, 0), "enable_gqa": True}
    _, lse = torch_varlen.varlen_attn_out(
        out, q, k, v, starts, starts, 30, 30, return_aux=SimpleNamespace(lse=True), **options
    )
    expected, expected_lse = ops.varlen_attention(q, k, v, starts, return_lse=True)
    assert_same_bits(out, expected)
    assert_same_bits(lse.T.contiguous(), expected_lse)


def test_torchs_parameters_are_all_taken():
    theirs = pytest.importorskip("torch.nn.attention.varlen")
    ours = list(inspect.signature(torch_varlen.varlen_attn_out).parameters)
    parameters = list(inspect.signature(theirs.varlen_attn).parameters)
    assert parameters[:7] == ours[1:8] and set(parameters) <= set(ours)


def parameter_gradients(model, real=..., **inputs):
    loss = model(**inputs).logits[real].float().log_softmax(-1)[..., 5].sum()
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


@on_cpu
@pytest.mark.parametrize("exact", [False, True], ids=["attention", "exact"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_eager_however_the_batch_is_padded(family, exact):
    model, inputs = make_model(family).train(), batch(20, (0, 20), (7, 20), (0, 11))
    twin, real = eager(model), inputs["attention_mask"].bool()
    model = make_exact(model) if exact else model
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()  # its name in 5.17
    assert_close(parameter_gradients(model, real, **inputs), parameter_gradients(twin, real, **inputs))


@on_cpu
@pytest.mark.parametrize("with_lengths", [False, True])
def test_packed_sequences_do_not_see_each_other(with_lengths):
    model, ids = make_model("mistral"), torch.randint(64, (1, 20))
    inputs = {"input_ids": ids, "position_ids": torch.tensor([[*range(12), *range(8)]]), "use_cache": False}
    if with_lengths:
        starts = torch.tensor([0, 12, 20], dtype=torch.int32)
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 12, "max_length_k": 12}
    apart = sum(parameter_gradients(eager(model), input_ids=part) for part in ids.split([12, 8], 1))
    assert_close(parameter_gradients(model, **inputs), apart)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False, "attention_mask": torch.ones(1, 5)}], ids=["cache", "mask"]
)
def test_packed_sequences_that_transformers_would_join_are_refused(options):
    model, ids = make_model("mistral"), torch.randint(64, (1, 5))
    model(ids, position_ids=torch.tensor([[0, 1, 7, 0, 0]]), **options)
    with pytest.raises(NotImplementedError, match="use_cache=False and no attention_mask"):
        model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1]]), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=on_cpu)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exact_model_has_one_set_of_logits(family, dtype, device):
    model = make_exact(make_model(family, device, dtype=dtype, hidden_size=96))
    inputs = batch(140, (0, 140), (15, 140), device=device)
    settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None, "disable_compile": True}
    generated = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **settings)
    ids = generated.sequences[1:, 15:-1]
    trained = model.train()(ids, use_cache=False).logits[0]
    assert trained.requires_grad
    trained = trained.detach()
    assert_same_bits(torch.stack(generated.logits)[:, 1], trained[-4:].float())

    positions = torch.tensor([[*range(5), *range(ids.shape[1])]], device=device)
    assert_same_bits(
        model(torch.cat([ids[:, :5], ids], 1), position_ids=positions, use_cache=False).logits[0, 5:].detach(), trained
    )
    with torch.no_grad():
        cache = DynamicCache(config=model.config)
        assert_same_bits(
            torch.cat([with_cache(model, part, cache).logits[0] for part in ids.split([100, 1, 27], 1)]), trained
        )


@torch.no_grad()
def test_a_loaded_model_stays_exact_through_train_and_eval(tmp_path):
    save_checkpoint(tmp_path)
    model = make_exact(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16))
    ids = torch.randint(97, (1, 40))
    loaded = model(ids).logits
    assert_same_bits(model.train()(ids).logits, loaded)
    assert_same_bits(model.eval()(ids).logits, loaded)


@torch.no_grad()
def test_make_exact_keeps_the_parameters_and_changes_no_other_model():
    config = AutoConfig.for_model("llama", hidden_size=32, num_attention_heads=2, num_hidden_layers=1, vocab_size=64)
    model, other, ids = *(AutoModelForCausalLM.from_config(config) for _ in range(2)), torch.randint(64, (1, 9))
    parameters, before, others = dict(model.named_parameters()), model(ids).logits, other(ids).logits
    assert make_exact(make_exact(model)) is model
    assert all(parameters.pop(name) is each for name, each in model.named_parameters()) and not parameters
    assert_close(model(ids).logits, before)
    assert_same_bits(other(ids).logits, others)
    assert other.config._attn_implementation != "prefixattn"
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_bits(twin(ids).logits, model(ids).logits)
        twin.lm_head.weight.zero_()
        assert not twin(ids).logits.any()


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("gemma2", {}, "gemma2"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_make_exact_refuses_by_name(family, settings, named):
    with pytest.raises(NotImplementedError, match=named):
        make_exact(make_model(family, **settings))


def test_a_foreign_module_is_refused_and_nothing_changes():
    model = make_model("llama")
    model.model.layers[1].mlp.up_proj = torch.nn.Sequential(model.model.layers[1].mlp.up_proj)
    with pytest.raises(NotImplementedError, match=r"layers\.1\.mlp\.up_proj, which is torch's Sequential"):
        make_exact(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_forward_that_someone_else_replaced_is_refused():
    model = make_model("llama")
    model.lm_head.forward = lambda x: x
    with pytest.raises(NotImplementedError, match="lm_head, whose forward was replaced"):
        make_exact(model)


def exact_llama(device="cpu", dtype=torch.bfloat16, **settings):
    return make_exact(make_model("llama", device, dtype=dtype, **settings))


class Lora(torch.nn.Module):
    def __init__(self, base_layer):
        super().__init__()
        self.base_layer = base_layer

    def forward(self, x, **options):
        return self.base_layer(x, **options)


def add_lora(model):
    model.model.layers[1].mlp.up_proj = Lora(model.model.layers[1].mlp.up_proj)


def replace_a_forward(model):
    model.model.norm.forward = lambda x: x


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (add_lora, r"layers\.1\.mlp\.up_proj, which is test_training's Lora"),
        (replace_a_forward, r"model\.norm was changed after make_exact"),
        (lambda model: model.set_output_embeddings(torch.nn.Linear(32, 64).bfloat16()), "lm_head was changed"),
        (lambda model: model.set_attn_implementation("sdpa"), "attn_implementation='sdpa'"),
    ],
)
def test_a_later_change_is_refused_when_the_model_runs(change, named):
    model, ids = exact_llama(), torch.arange(5)[None]
    model(ids)
    change(model)
    for run in model, model.model, model.forward:
        with pytest.raises(NotImplementedError, match=named):
            run(ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_is_refused_when_the_model_runs(dtype, device):
    model = exact_llama(device, dtype)
    with torch.autocast(device.type, torch.bfloat16), pytest.raises(NotImplementedError, match="under autocast"):
        model(torch.arange(5, device=device)[None])


def test_casting_before_or_after_gives_the_bits_of_a_model_made_in_that_dtype():
    made, ids = exact_llama(), torch.randint(64, (1, 400))
    for convert in lambda model: make_exact(model).bfloat16(), lambda model: make_exact(model.bfloat16()):
        wide = make_model("llama")
        wide.load_state_dict(made.state_dict())
        assert_same_bits(convert(wide)(ids).logits, made(ids).logits)


def test_positions_follow_from_the_mask(device):
    model, inputs = exact_llama(device), batch(40, (0, 40), (23, 40), (4, 30), device=device)
    ids, mask = inputs.values()
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        steps = [with_cache(model, ids[:, a:b], cache, attention_mask=mask[:, :b]).logits for a, b in ((0, 9), (9, 40))]
    for logits in model(**inputs).logits, model.lm_head(model.model(ids, mask)[0]), torch.cat(steps, 1):
        for row, real in enumerate(mask.bool()):
            assert_same_bits(logits[row, real], model(ids[row, real][None]).logits[0])


def test_packed_documents_are_kept_apart_or_refused(device):
    model, ids = exact_llama(device), torch.randint(64, (1, 5), device=device)
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1]], device=device)}
    assert_same_bits(model(ids, **packed, use_cache=False).logits[:, 3:], model(ids[:, 3:]).logits)
    for options in {}, {"use_cache": True}, {"use_cache": False, "attention_mask": torch.ones_like(ids)}:
        with pytest.raises(NotImplementedError, match="use_cache=False and no attention_mask"):
            model(ids, **packed, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_inductor_gives_the_eager_bits_and_still_refuses_a_change(dtype, device):
    if dtype == torch.float32 and device.type == "cuda":
        pytest.skip("a GPU has no float32 backward")
    torch.compiler.reset()
    model = exact_llama(device, dtype, attention_bias=True, mlp_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    compiled, inputs = torch.compile(model, fullgraph=True), batch(40, (0, 40), (23, 40), device=device)
    logits = compiled(**inputs, use_cache=False).logits
    assert_same_bits(logits, model(**inputs).logits)
    if not pretend_cuda.capability():  # Inductor's backward kernels call libdevice, which the interpreter lacks
        logits.sum().backward()
    add_lora(model)
    with pytest.raises(Exception, match="Lora"):
        compiled(**inputs, use_cache=False)
