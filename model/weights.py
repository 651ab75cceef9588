"""A model's weights: how they lie in memory, which sets of them may be loaded, and how a trainer sees them."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from prefixattn.ops.checks.tensors import FLOATS

from .config import LlamaConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DERIVED = "rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"  # old checkpoints store them


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    attention_out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Fused(NamedTuple):
    """Weights that multiply the same input are stacked, so that one matmul serves them all."""

    embedding: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Tensor


class Store:
    """Weights are allocated once and then written in place, so that a captured CUDA graph outlives a reload."""

    def __init__(
        self, config: LlamaConfig, device: torch.device, dtype: torch.dtype, tensors: Iterable[Tensor] = ()
    ) -> None:
        self._config, self._device, self._dtype, self._given = config, device, dtype, iter(tensors)
        self.tensors: list[Tensor] = []  # the fused ones
        self.first_memory: list[Tensor] = []  # see `_allocate`
        self.named: dict[str, Tensor] = {}  # by their names in a checkpoint; views of the fused tensors
        self._names: list[list[str]] = []  # that each fused tensor stacks
        hidden, vocab = config.hidden_size, config.vocab_size
        embedding = self._allocate({EMBEDDING: vocab}, hidden)
        layers = [self._allocate_layer(index) for index in range(config.num_hidden_layers)]
        norm = self._allocate({"model.norm.weight": hidden})
        head = embedding if config.tie_word_embeddings else self._allocate({HEAD: vocab}, hidden)
        self.fused = Fused(embedding, layers, norm, head)
        # What is handed out is other tensors on the same memory, so that pointing one elsewhere shows.
        self._weights: dict[str, Tensor] = {}
        self._parameters: dict[str, Parameter] = {}

    def __reduce__(self) -> tuple:
        """A copy makes its views anew, since neither `pickle` nor a parameter's copy keeps memory shared."""
        return Store, (self._config, self._device, self._dtype, self.tensors), self._parameters

    def __setstate__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters
        self.reattach(parameters)

    @property
    @torch.inference_mode(False)
    def weights(self) -> Mapping[str, Tensor]:
        """The same memory as `named`."""
        self._weights = self._weights or {name: weight.detach() for name, weight in self.named.items()}
        return MappingProxyType(self._weights)

    @property
    @torch.inference_mode(False)
    def parameters(self) -> dict[str, Parameter]:
        """The same memory as `named`, for an optimizer."""
        self._parameters = self._parameters or {name: Parameter(weight) for name, weight in self.named.items()}
        return self._parameters

    def with_gradients(self) -> Fused:
        """`fused`, with its gradients led to `parameters`. Nothing is copied."""
        parameters = self.parameters
        stacked = {
            id(fused): _Stack.apply(fused, *map(parameters.get, names))
            for fused, names in zip(self.tensors, self._names)
        }
        embedding, layers, norm, head = self.fused
        layers = [Layer._make([stacked.get(id(weight)) for weight in layer]) for layer in layers]
        return Fused(stacked[id(embedding)], layers, stacked[id(norm)], stacked[id(head)])

    def find_loose(self) -> str | None:
        """The name of a weight whose memory was taken away, or that was handed out and now has other memory."""
        for fused, names in zip(self.tensors, self._names):
            if fused.untyped_storage().nbytes() < fused.nbytes:
                return names[0]
        for name, tensor in *self._weights.items(), *self._parameters.items():
            own = self.named[name]
            if (tensor.dtype, tensor.device) != (own.dtype, own.device) or not tensor.is_set_to(own):
                return name
        return None

    @torch.inference_mode(False)
    def reattach(self, names: Iterable[str]) -> None:
        """Point what was handed out under these names at the model's memory again."""
        for name in names:
            for handed_out in self._weights, self._parameters:
                if name in handed_out:
                    handed_out[name].data = self.named[name]

    def locate(self) -> list[int]:
        """The fused tensors' addresses. Memory that they have left is let go."""
        addresses = [tensor.data_ptr() for tensor in self.tensors]
        in_use = set(addresses)
        self.first_memory = [memory for memory in self.first_memory if memory.data_ptr() in in_use]
        return addresses

    def accept(self, weights: Mapping[str, Tensor], partial: bool = False) -> dict[str, Tensor]:
        """The weights under the names of `named`. They must be this model's, and unless `partial`, all of it."""
        accepted = {
            name.replace("_orig_mod.", ""): each for name, each in weights.items() if not name.endswith(_DERIVED)
        }
        is_tied = self._config.tie_word_embeddings
        for name, tensor in accepted.items():
            _check_weight(name, tensor, self.named.get(EMBEDDING if is_tied and name == HEAD else name))
        if is_tied and HEAD in accepted:
            head = accepted.pop(HEAD)
            if not accepted.setdefault(EMBEDDING, head).equal(head):
                raise ValueError(f"the config has tie_word_embeddings=True, but {HEAD} differs from {EMBEDDING}")
        if not partial and (missing := self.named.keys() - accepted.keys()):
            raise ValueError(f"the weights lack {min(missing)} ({len(missing)} missing in all)")
        return accepted

    def _allocate_layer(self, index: int) -> Layer:
        def allocate(rows: dict[str, int], *columns: int, kind: str = "weight") -> Tensor:
            return self._allocate({f"model.layers.{index}.{name}.{kind}": n for name, n in rows.items()}, *columns)

        config = self._config
        hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        q, kv = config.num_attention_heads * dim, config.num_key_value_heads * dim
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        return Layer(
            attention_norm=allocate({"input_layernorm": hidden}),
            qkv=allocate(qkv, hidden),
            qkv_bias=allocate(qkv, kind="bias") if config.qkv_bias else None,
            q_norm=allocate({"self_attn.q_norm": dim}) if config.qk_norm else None,
            k_norm=allocate({"self_attn.k_norm": dim}) if config.qk_norm else None,
            attention_out=allocate({"self_attn.o_proj": hidden}, q),
            mlp_norm=allocate({"post_attention_layernorm": hidden}),
            gate_up=allocate({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden),
            down=allocate({"mlp.down_proj": hidden}, inner),
        )

    @torch.inference_mode(False)  # or torch would not count changes to it
    def _allocate(self, rows: dict[str, int], *columns: int) -> Tensor:
        fused = next(self._given, None)
        if fused is None:
            fused = torch.empty(sum(rows.values()), *columns, device=self._device, dtype=self._dtype)
        if fused.is_cpu and not fused.is_shared():
            # A multiprocessing queue moves a tensor to shared memory, on a thread of its own. A step may then be
            # reading the old memory, so that has another owner.
            self.first_memory.append(fused)
            fused = torch.from_dlpack(fused)
        self.named.update(zip(rows, fused.split(list(rows.values()))))
        self.tensors.append(fused)
        self._names.append(list(rows))
        return fused


class _Stack(torch.autograd.Function):
    """`torch.cat(parts)`, where that lies in memory already."""

    @staticmethod
    def forward(context: Any, fused: Tensor, *parts: Tensor) -> Tensor:
        context.rows = [len(part) for part in parts]
        return fused.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple:
        return None, *grad.split(context.rows)


def _check_weight(name: str, tensor: Tensor, own: Tensor | None) -> None:
    if own is None:
        raise ValueError(f"the weights have {name}, which this model would ignore")
    if type(tensor) not in (Tensor, Parameter) or tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be a plain, dense tensor that holds its data")
    if tensor.dtype not in (*FLOATS, torch.float64):
        raise ValueError(f"{name} must be an unquantized floating-point tensor, got {tensor.dtype}")
    if tensor.shape != own.shape:
        raise ValueError(f"{name} must have shape {list(own.shape)}, got {list(tensor.shape)}")
