"""The back end inside SGLang's own engine, each time in a new process."""

import ast
import os
import re
import subprocess
import sys

import pretend_cuda
import pytest
import torch
from test_transformers import make_model
from tiny_llama import smol_lm
from transformers import AutoModelForCausalLM

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(pretend_cuda.capability() > 0, reason="SGLang's own kernels do not run under pretend_cuda"),
]

# SGLang's own kernels come as a CUDA build, and on a CPU it can do without them.
NO_KERNELS = """
from unittest.mock import MagicMock

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""
SERVE = """
import sglang, torch
from sglang.srt.model_executor.model_runner import ModelRunner

if not torch.cuda.is_available():  # its batch-invariant matmuls need a GPU
    ModelRunner.maybe_enable_batch_invariant_mode = lambda self: None

if __name__ == "__main__":
    engine = sglang.Engine(**{options})
    greedy = {{"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}}
    results = [result for _ in "12" for result in engine.generate(input_ids={prompts}, sampling_params=greedy)]
    print("=>", ([each["meta_info"]["cached_tokens"] for each in results], [each["output_ids"] for each in results]))
    engine.shutdown()
"""


def serve_twice(folder, prompts, planner="auto", **settings):
    options = {"attention_backend": "prefixattn", "skip_tokenizer_init": True, "context_length": 1024, **settings}
    options |= {"max_total_tokens": 4096, "max_running_requests": 8, "chunked_prefill_size": 64}
    environment = os.environ | {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    if not torch.cuda.is_available():
        (folder / "sgl_kernel.py").write_text(NO_KERNELS)
        environment["SGLANG_USE_CPU_ENGINE"] = "1"
        options |= {"device": "cpu", "disable_overlap_schedule": True}
    first_line = "import device_planner_in_servers" if planner == "device" else ""
    (folder / "serve.py").write_text(first_line + SERVE.format(options=options, prompts=prompts))
    output = subprocess.check_output([sys.executable, folder / "serve.py"], text=True, env=environment, timeout=500)
    assert ("planned on the device" in output) == (planner == "device")
    return ast.literal_eval(re.search("=> (.*)", output)[1])


SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
RANDOM_MODELS = {
    "gemma2": {"sliding_window": 20, "hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": SLIDING,
    "exaone4": SLIDING | {"sliding_window_pattern": "LG", "head_dim": 8},
    "gemma4_text": SLIDING | {"global_head_dim": 32, "hidden_size_per_layer_input": 0},
}


def save_model(name, folder):
    make_model(name, **RANDOM_MODELS[name]).save_pretrained(folder / "model")
    return str(folder / "model")


@pytest.mark.parametrize(
    ("model", "settings", "cached"),
    [
        ("smol_lm", {}, 64),
        ("smol_lm", {"enable_deterministic_inference": True}, 64),
        ("gemma2", {"page_size": 1}, 69),
        ("gemma2", {"planner": "device"}, 64),
        ("gpt_oss", {}, 64),
        ("exaone4", {}, 64),
    ],
    ids=["default", "deterministic", "window and pages of 1", "window and the device planner", "gpt_oss", "exaone4"],
)
def test_sglangs_engine_generates_the_tokens_of_transformers_on_a_miss_and_a_hit(model, settings, cached, tmp_path):
    model = smol_lm() if model == "smol_lm" else save_model(model, tmp_path)
    prompts = [torch.randint(3, 64, (70,)).tolist()]
    hits, generated = serve_twice(tmp_path, prompts, model_path=model, dtype="float32", **settings)
    eager = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager", dtype=torch.float32)
    greedy = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    assert hits == [0, cached]
    assert generated == 2 * [eager.generate(torch.tensor([p]), **greedy)[0, -6:].tolist() for p in prompts]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gpt_oss", ["attention_backend"]),
        ("gpt_oss", ["prefill_attention_backend", "decode_attention_backend"]),
        ("exaone4", ["attention_backend"]),
        ("gemma4_text", ["attention_backend"]),
    ],
)
def test_a_model_with_a_list_of_back_ends_takes_ours_and_still_refuses_others(model, settings, tmp_path, device):
    """The settings alone, since Gemma 4 runs only with SGLang's own kernels."""
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, resolved_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    def resolve(name):
        arguments = ServerArgs(model_path=path, device=device.type, **dict.fromkeys(settings, name))
        arguments.resolve_once()
        return attention_backends_of(resolved_view(arguments))

    load_plugins()
    path = save_model(model, tmp_path)
    assert resolve("prefixattn") == ("prefixattn", "prefixattn")
    with pytest.raises(AssertionError, match="attention back"):
        resolve("torch_native")
