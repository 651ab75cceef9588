"""Small random Llamas: as engines, and as checkpoints written by transformers."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import shutil
import tempfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from prefixattn.cli.trials import check_equal
from prefixattn.model import Engine, LlamaConfig, llama
from prefixattn.model.engine.runner import Chunk, Runner

SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = LlamaConfig(
    vocab_size=97,
    hidden_size=48,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    max_position_embeddings=1024,
)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "qwen2": {"family": "qwen2", "num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "num_key_value_heads": 2, "head_dim": 16},
    "mistral": {"family": "mistral", "num_key_value_heads": 1, "sliding_window": 11},
    "yarn": {"rope_parameters": YARN, "head_dim": 32, "max_position_embeddings": 256},
}


def make_engine(cache_tokens=1024, config=None, **options):
    """Engines with the same seed have the same weights. The pool starts as NaN, so that reading too far shows."""
    engine = Engine.from_config(dataclasses.replace(CONFIG, **config or {}), cache_tokens=cache_tokens, **options)
    engine.runner.kv.fill_(torch.nan)
    return engine


def tokens(count, seed=0):
    """Random ids that begin with `seed`, so that different seeds share no prefix."""
    generator = torch.Generator().manual_seed(seed)
    return [seed, *torch.randint(CONFIG.vocab_size, (count - 1,), generator=generator).tolist()]


def ask(engine, prompt, max_new_tokens=2, tenant=None, **options):
    return engine.generate([prompt], max_new_tokens, tenant, return_logits=True, **options)[0]


def cold(prompt, max_new_tokens=2, **options):
    """What a request gives alone, on an engine that has seen nothing."""
    return ask(make_engine(**options), prompt, max_new_tokens)


def assert_same_bits(result, expected):
    assert result.token_ids == expected.token_ids
    check_equal("logits and logprobs", (result.logits, result.logprobs), (expected.logits, expected.logprobs))


def assert_idle(engine):
    """No page has leaked, and none is held."""
    engine.cache.audit()
    assert engine.cache.held_pages == 0


@contextlib.contextmanager
def fail_after(layers):
    """A context in which the model is interrupted, once it has written this many layers' keys and values."""
    calls, write_kv = itertools.count(), llama.rope_and_write_kv

    def write_or_fail(*args, **kwargs):
        if next(calls) == layers:
            raise KeyboardInterrupt
        return write_kv(*args, **kwargs)

    with (
        mock.patch.object(llama, "rope_and_write_kv", write_or_fail),
        mock.patch.object(Runner, "_graph", lambda *_: None),
    ):
        yield


def save_checkpoint(folder, max_shard_size="1GB", family="llama", **settings):
    """Returns the float32 model of transformers that was saved."""
    import transformers

    shape = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    settings = shape | {"num_attention_heads": 4, "initializer_range": 0.2} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.uniform_(0.5, 1.5)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model


@functools.cache
def _why_no_smol_lm():
    try:
        pytest.importorskip("huggingface_hub").snapshot_download(SMOL_LM, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        return f"needs {SMOL_LM}, which cannot be downloaded here ({type(error).__name__})"


def smol_lm():
    """The real model's name. With no network and no copy of it, the test is skipped."""
    if reason := _why_no_smol_lm():
        pytest.skip(reason)
    return SMOL_LM


@functools.cache
def chat_checkpoint(**settings):
    """A folder with a tiny Llama and the real tokenizer and chat template of SmolLM2."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_lm())
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    shape = {"vocab_size": 49152, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_checkpoint(folder, **shape | settings).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chunk(cached, fresh, pages):
    """For a runner that has no cache: `fresh` tokens on the first `pages` pages."""
    lease = SimpleNamespace(cached=0, pages=np.arange(pages, dtype=np.int32), stale_pages=(), copy=None)
    return Chunk(np.zeros(fresh, np.int32), cached, lease, 1)
