"""llama.cpp, through the C calls of llama-cpp-python 0.3.38, on a checkpoint that is converted to 16-bit GGUF."""

import logging
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixattn.model.checkpoint import Checkpoint
from prefixattn.model.config import LlamaConfig

CONTEXT = 2560  # a prompt of 2,048 tokens and all that its samples add
MOST_SEQUENCES = 8


def _write_gguf(checkpoint: Checkpoint, dtype: torch.dtype, path: Path) -> None:
    import gguf

    config, writer = checkpoint.config, gguf.GGUFWriter(path, "llama")
    _write_settings(writer, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {torch.float16: gguf.GGMLQuantizationType.F16, torch.bfloat16: gguf.GGMLQuantizationType.BF16}[dtype]
    for name, weight in checkpoint.weights().items():
        if ".q_proj." in name or ".k_proj." in name:  # its RoPE turns neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own_name = names.get_name(name, try_suffixes=[".weight"])
        assert own_name
        if weight.ndim == 1:
            writer.add_tensor(own_name, weight.float().numpy())
        else:
            writer.add_tensor(own_name, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_settings(writer: Any, config: LlamaConfig) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)


class LlamaCpp:
    """Its sequences lie in one cache, where copies share their cells."""

    def __init__(self, model: str, dtype: torch.dtype, flash: bool) -> None:
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        self._api, checkpoint = llama_cpp, Checkpoint(model)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.gguf")
            _write_gguf(checkpoint, dtype, path)
            weights = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.n_seq_max, settings.kv_unified, settings.flash_attn_type = MOST_SEQUENCES, True, int(flash)
        context = llama_cpp.llama_init_from_model(weights, settings) if weights else None
        if not weights or not context:
            raise RuntimeError("llama.cpp did not load the model")
        weakref.finalize(self, lambda: (llama_cpp.llama_free(context), llama_cpp.llama_model_free(weights)))
        self._context, self._batch = context, llama_cpp.llama_batch_init(CONTEXT, 0, 1)
        self._length, self._vocab_size = 0, checkpoint.config.vocab_size

    def keep(self, tokens: int, copies: int) -> None:
        memory: Any = self._api.llama_get_memory(self._context)
        for sequence in range(MOST_SEQUENCES):
            self._api.llama_memory_seq_rm(memory, sequence, 0 if sequence else tokens, -1)
        for sequence in range(1, copies):
            self._api.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
        self._length = tokens

    def extend(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        batch, row = self._batch, 0
        for sequence, own in enumerate(tokens):
            for index, token in enumerate(own):
                batch.token[row], batch.pos[row] = token, self._length + index
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = index == len(own) - 1
                row += 1
        batch.n_tokens = row
        if status := self._api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self._length += len(tokens[0])
        logits = self._api.llama_get_logits_ith(self._context, -1)
        return torch.tensor(np.ctypeslib.as_array(logits, [self._vocab_size]))
