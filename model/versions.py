"""Tells when a model's weights have changed, so that keys are never served to other weights than made them."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from prefixattn.ops.checksum import checksum

from .weights import Store


class WeightVersion:
    """Three things tell of a change.

    torch counts in-place ops on a tensor and its views. Fused optimizers bypass that, so their steps are heard.
    Nothing hears a write through `.data`, numpy or another process, so weights that were handed out get a checksum.
    """

    def __init__(self, store: Store, backend: str) -> None:
        self._store, self._backend = store, backend
        self._other_changes = 0
        self._first_checksum: int | None = None
        self._checksum: int | None = None  # None while it is the first
        self.loose: str | None = None  # the name of a weight that was handed out, and is no longer the model's

    @property
    def current(self) -> tuple:
        """It differs after any change that has been noticed. Reading it reads no weight."""
        counted = self._other_changes + sum([tensor._version for tensor in self._store.tensors])
        return counted, self._checksum, self.loose

    @property
    def is_watched(self) -> bool:
        return self._first_checksum is not None

    def advance(self) -> None:
        self._other_changes += 1

    def watch(self) -> None:
        """Call this before the weights are handed out."""
        if not self.is_watched:
            _hear_optimizers()
            _watched.add(self)
            self._first_checksum = checksum(self._store.tensors, self._backend)

    def look_for_unseen_changes(self) -> None:
        """One read of the weights, if they were ever handed out."""
        if self.is_watched:
            self.look_for_loose_weights()
            found = self._checksum if self.loose else checksum(self._store.tensors, self._backend)
            self._checksum = None if found == self._first_checksum else found

    def look_for_loose_weights(self) -> None:
        self.loose = self._store.find_loose()

    def is_among(self, storages: set[int]) -> bool:
        return any(tensor.untyped_storage().data_ptr() in storages for tensor in self._store.tensors)


_watched: "weakref.WeakSet[WeightVersion]" = weakref.WeakSet()


@functools.cache
def _hear_optimizers() -> None:
    register_optimizer_step_pre_hook(_on_optimizer_step)  # in case the step is cut short
    register_optimizer_step_post_hook(_on_optimizer_step)


def _on_optimizer_step(optimizer: Any, *_: object) -> None:
    if torch.compiler.is_compiling():  # it would break the graph, and torch counts the writes of compiled code
        return
    if versions := list(_watched):
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        storages = {each.untyped_storage().data_ptr() for each in parameters if _is_plain(each)}
        for version in versions:
            if version.is_among(storages):
                version.advance()


def _is_plain(parameter: Tensor) -> bool:
    """A sparse or distributed tensor has no storage of its own, and so is none of ours."""
    return type(parameter) in (Tensor, Parameter) and parameter.layout == torch.strided
