"""Splits a stacked parameter into the experts that train and a frozen rest, for `kt_trainable_experts`.

The parameter keeps its name and identity, but only the chosen experts' values, so that gradients, optimizers and
checkpoints see nothing else. The whole stack moves to a child module, `frozen_experts`, where it keeps its storage
format and its chosen experts go unused. Whatever hands weights to other tools joins the two again.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.moe.weights.lazy import LazyParameter, make_lazy, make_plain, storage_of
from accelerate_kt.moe.weights.storage import OnDisk, Overlaid, SomeExperts

if TYPE_CHECKING:
    from accelerate_kt.moe.layers.base import Slot

FROZEN = "frozen_experts"


class Selection(NamedTuple):
    """Where some experts lie in a tensor of all: along its rows, or interleaved in its columns as in LoRA's B."""

    experts: Sequence[int]
    num_experts: int
    in_columns: bool = False

    def whole_shape(self, part: Sequence[int]) -> torch.Size:
        """Return the shape for all experts, given that for the selected ones."""
        return self._resized(part, len(self.experts), self.num_experts)

    def take(self, whole: Tensor) -> Tensor:
        """Copy the selected experts into a tensor of their own."""
        part = whole.new_empty(self._resized(whole.shape, self.num_experts, len(self.experts)))
        self._by_expert(part, len(self.experts)).copy_(self._by_expert(whole, self.num_experts)[list(self.experts)])
        return part

    def put(self, whole: Tensor, part: Tensor) -> Tensor:
        """Write `part` over the selected experts of `whole`, and return that."""
        self._by_expert(whole, self.num_experts)[list(self.experts)] = self._by_expert(part, len(self.experts))
        return whole

    def copy_with(self, frozen: Tensor, part: Tensor) -> Tensor:
        """Return a copy of `frozen` with `part` in its place, in a dtype that holds both."""
        dtype = torch.promote_types(frozen.dtype, part.dtype)
        return self.put(frozen.detach().to(dtype, copy=True), part.detach().to(dtype))

    def joined(self, frozen: Tensor, part: Tensor) -> Tensor:
        """Return `frozen` with `part` in its place. Matrices are read only when they are used."""
        if part.ndim < 3:
            return self.copy_with(frozen, part)
        dtype = torch.promote_types(frozen.dtype, part.dtype)
        rows = {expert: row for row, expert in enumerate(self.experts)}
        storage = Overlaid(
            shape=frozen.shape, dtype=dtype, matrices=part.detach(), digest_parts={}, rows=rows, rest=frozen
        )
        return LazyParameter(storage, False, is_view=True)

    def _resized(self, shape: Sequence[int], present: int, wanted: int) -> torch.Size:
        return torch.Size(
            size // present * wanted if dim == self.in_columns else size for dim, size in enumerate(shape)
        )

    def _by_expert(self, tensor: Tensor, count: int) -> Tensor:
        return tensor.unflatten(1, (-1, count)).movedim(2, 0) if self.in_columns else tensor.unflatten(0, (count, -1))


class Split(NamedTuple):
    """One parameter's two parts."""

    chosen: "Slot"
    frozen: "Slot"
    selection: Selection


class FrozenExperts(nn.Module):
    """Holds frozen stacks. Only `state_dict(keep_vars=True)`, which gives parameters as they are held, lists them."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if keep_vars:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, _: bool, *results: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, False, *results)

    @classmethod
    def under(cls, module: nn.Module, name: str) -> "FrozenExperts":
        """Return the module's child of this name, after adding it if need be."""
        if not isinstance(child := module._modules.get(name), cls):
            module.add_module(name, child := cls())
        return child


def split_off(split: Split) -> None:
    """Move the parameter in `split.chosen` to `split.frozen`, and leave its selected experts behind."""
    parameter, selection = split.chosen.parameter, split.selection
    storage, parameter.grad = storage_of(parameter), None
    frozen = nn.Parameter(parameter.data, False) if storage is None else LazyParameter(storage, False)
    split.frozen.module.register_parameter(split.frozen.name, frozen)
    # From the files if possible, since an earlier forward pass may have quantized them.
    if storage and isinstance(on_disk := (storage.origin or storage).cast(storage.dtype), OnDisk):
        shape = torch.Size([len(selection.experts), *on_disk.shape[1:]])
        make_lazy(
            parameter, dataclasses.replace(on_disk, shape=shape, source=SomeExperts(on_disk.source, selection.experts))
        )
    elif storage:
        make_plain(parameter, torch.stack([storage.read(expert).to(storage.dtype) for expert in selection.experts]))
    else:
        make_plain(parameter, selection.take(parameter.data))
    hooks = _StockStateDict(split)
    split.chosen.module.register_state_dict_post_hook(hooks)
    split.chosen.module.register_load_state_dict_pre_hook(hooks.before_loading)


class _StockStateDict:
    """Gives `state_dict` and `load_state_dict` the stock model's shapes. On ranks, that would take a collective."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        chosen, frozen, selection = self._split
        part = state.get(key := prefix + chosen.name)
        if part is not None and part is not chosen.parameter and not isinstance(part, DTensor):
            state[key] = selection.joined(frozen.parameter, part)

    @torch.no_grad()
    def before_loading(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        chosen, frozen, selection = self._split
        whole = state.get(key := prefix + chosen.name)
        if whole is not None and whole.shape == frozen.parameter.shape and not isinstance(frozen.parameter, DTensor):
            whole, rest = whole.cpu(), frozen.parameter
            state[key] = selection.take(whole)
            # With its own values for the chosen experts, an unchanged rest keeps its format.
            rest.copy_(selection.put(whole.to(rest.dtype, copy=True), selection.take(rest)))
