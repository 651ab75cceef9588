"""Tells when a model's weights have changed, so that keys are never served to other weights than made them."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from prefixattn.ops.dispatch.library import never_compiled


class WeightVersion:
    """torch counts in-place ops on a tensor and its views. Fused optimizers bypass that, so their steps are heard."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._other_changes = 0
        _watched.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a model is watched too."""
        vars(self).update(state)
        _watched.add(self)

    @property
    def current(self) -> int:
        """Any change raises it."""
        return self._other_changes + sum([tensor._version for tensor in self._tensors])

    def advance(self) -> None:
        self._other_changes += 1

    def is_among(self, storages: set[int]) -> bool:
        return any(tensor.untyped_storage().data_ptr() in storages for tensor in self._tensors)


_watched: "weakref.WeakSet[WeightVersion]" = weakref.WeakSet()


def _on_optimizer_step(optimizer: Any, *_: object) -> None:
    if versions := list(_watched):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        storages = {each.untyped_storage().data_ptr() for each in parameters if _is_plain(each)}
        for version in versions:
            if version.is_among(storages):
                version.advance()


def _is_plain(parameter: Tensor) -> bool:
    """A sparse or distributed tensor has no storage of its own, and so is none of ours."""
    return type(parameter) in (Tensor, Parameter) and parameter.layout == torch.strided


# Before a step too, in case it is cut short.
register_optimizer_step_pre_hook(never_compiled(_on_optimizer_step))
register_optimizer_step_post_hook(never_compiled(_on_optimizer_step))
