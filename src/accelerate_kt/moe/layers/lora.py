"""LoRA on grouped experts, kept as two thin factors. PEFT alone would build a full-size weight at every forward pass.

PEFT stores all E experts' factors in two matrices, A [E * r, in] and B [out, r * E]. Expert `e` has
`A.view(E, r, in)[e]` and `B.view(out, r, E)[:, :, e]`. Each adapter is checked once against PEFT's own forward pass.
"""

import bisect
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.parallel.dispatcher import Exchange
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import like_shard
from accelerate_kt.patches.instances import ACTIVATE_LORA, LORA_DELTA

if TYPE_CHECKING:
    from peft.tuners.lora import ParamWrapper


def is_param_wrapper(module: nn.Module) -> bool:
    """Whether this is PEFT's LoRA wrapper around one parameter, as `target_parameters` makes it."""
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].tuners.lora.ParamWrapper)


class GroupedLora:
    """Reads one layer's adapters from PEFT's wrappers. Those stay, so that PEFT still switches, saves and merges."""

    def __init__(self, layer: ExpertLayer, wrappers: list[Any]) -> None:
        self._layer, self._wrappers = layer, wrappers
        self._active: list[
            tuple[ParamWrapper, str]
        ] = []  # (wrapper, adapter name), while a forward pass is inside PEFT
        for wrapper in wrappers:
            if wrapper.get_param().ndim != 3:
                raise ValueError(
                    f"The expert engine cannot put LoRA on `{layer.name}.{wrapper.parameter_name}`. Name only the "
                    "experts' 3-D weights in `target_parameters`."
                )

    def slots(self) -> list[Slot]:
        """Return the slots of every adapter's two factors."""
        return [slot for _, _, slot in self.factors()]

    def factors(self) -> list[tuple[str, str, Slot]]:
        """Return each factor's name, such as `down_proj_A`, its adapter's name, and its slot."""
        return [
            (f"{wrapper.parameter_name}_{letter}", adapter, _slot_of(factor))
            for wrapper in self._wrappers
            for letter, factors in (("A", wrapper.lora_A), ("B", wrapper.lora_B))
            for adapter, factor in factors.items()
        ]

    def trained_experts(self) -> frozenset[int] | None:
        """Return the chosen experts, counted from this rank's first, or None if the others need gradients too."""
        layer = self._layer
        if not (self._wrappers and layer.splits and layer.chosen):
            return None
        return frozenset(expert - layer.local_experts.start for expert in layer.chosen)

    def take_over(self) -> None:
        """Make the wrappers hand their active factors to the engine. Safe to repeat."""
        for wrapper in self._wrappers:
            if LORA_DELTA.name not in vars(wrapper):  # else it has been checked
                _require_same_as_peft(self._layer.name, wrapper, self._product)
            ACTIVATE_LORA.install(wrapper, functools.partial(self._activate, wrapper))
            LORA_DELTA.install(wrapper, functools.partial(self._delta_weight, wrapper))
            self._layer.upcast_before_merging(wrapper, [Slot(self._layer.module, wrapper.parameter_name)])

    def added_to(self, projection: Projection, name: str, is_transposed: bool, exchange: Exchange | None) -> Projection:
        """Return `projection` with the factors of all active adapters on the weight `name`, joined along the rank."""
        pairs = []
        for wrapper, adapter in self._active:
            if wrapper.parameter_name == name:
                left, right = self._factors(wrapper, adapter, exchange)
                pairs.append((right.mT, left.mT) if is_transposed else (left, right))
        if not pairs:
            return projection
        if sum(right.shape[1] for _, right in pairs) % 2:  # the compiled kernel takes bf16 in pairs
            pairs.append((torch.zeros_like(pairs[0][0][:, :, :1]), torch.zeros_like(pairs[0][1][:, :1])))
        # Both lie with the rank outermost, so that their rows are long.
        a, b = torch.cat([right for _, right in pairs], 1), torch.cat([left.mT for left, _ in pairs], 1)
        return projection._replace(lora_a=a.contiguous(), lora_b=b.contiguous().mT)

    def dropout_on(self, name: str) -> float:
        """Return the probability with which the active adapters on the weight `name` drop an input, in this pass."""
        modules = [wrapper.lora_dropout[adapter] for wrapper, adapter in self._active if wrapper.parameter_name == name]
        found = {module.p if isinstance(module, nn.Dropout) and module.training else 0 for module in modules}
        if len(found) > 1:
            raise ValueError(
                f"The active adapters on `{self._layer.name}.{name}` differ in `lora_dropout`, but the expert engine "
                "runs them as one. Give them the same value."
            )
        return next(iter(found), 0)

    @contextmanager
    def _activate(self, wrapper: "ParamWrapper", adapters: list[str]) -> Iterator[None]:
        outer = self._active
        self._active = outer + [(wrapper, adapter) for adapter in adapters if adapter in wrapper.lora_A]
        try:
            yield
        finally:
            self._active = outer

    def _delta_weight(self, wrapper: "ParamWrapper", adapter: str, *args: Any, **kwargs: Any) -> Tensor:
        """Compute what a merge adds to the weight, with the weight's shape and sharding."""
        ranks, weight = self._layer.ranks, wrapper.get_param()
        product = self._product(wrapper, adapter, None if ranks is None else Exchange(ranks, self._layer.name))
        return like_shard(product.to(weight.dtype), weight)

    def _product(self, wrapper: "ParamWrapper", adapter: str, exchange: Exchange | None = None) -> Tensor:
        left, right = self._factors(wrapper, adapter, exchange)
        return left.float() @ right.float()

    def _factors(self, wrapper: "ParamWrapper", adapter: str, exchange: Exchange | None) -> tuple[Tensor, Tensor]:
        """Return this rank's factors, [experts, m, rank] and [experts, rank, n], for a weight [experts, m, n]."""
        layer, factors = self._layer, (wrapper.lora_A[adapter], wrapper.lora_B[adapter])
        parts = [layer.local_experts] if exchange is None else exchange.ranks.parts(layer.num_experts)
        splits = [layer.splits[slot] for slot in map(_slot_of, factors) if slot in layer.splits]
        if splits:
            chosen, own = splits[0].selection.experts, layer.local_experts
            rows = [range(bisect.bisect_left(chosen, p.start), bisect.bisect_left(chosen, p.stop)) for p in parts]
            places = torch.tensor([e - own.start for e in chosen if e in own], dtype=torch.long, device="cpu")
            frozen = self._own([split.frozen.parameter for split in splits], adapter, parts, exchange)
            trained = self._own([*map(_weight_of, factors)], adapter, rows, exchange)
            a, b = (rest.to(part.dtype).index_copy(0, places, part) for rest, part in zip(frozen, trained, strict=True))
        else:
            a, b = self._own([*map(_weight_of, factors)], adapter, parts, exchange)
        b = b * wrapper.scaling[adapter]
        return (b, a) if wrapper._did_swap_in_out_features else (a.mT, b.mT)

    def _own(
        self, factors: Sequence[Tensor], adapter: str, parts: list[range], exchange: Exchange | None
    ) -> tuple[Tensor, Tensor]:
        """Take this rank's experts from PEFT's A and B, as [experts, rank, in] and [experts, out, rank].

        `parts` has each rank's experts, out of those that the factors hold.
        """
        (a, b), count = factors, parts[-1].stop
        rank = len(a) // count
        if exchange is None:
            b = _by_expert(b, count).mT
        elif isinstance(a, DTensor) and isinstance(b, DTensor):
            a, b = _fetch_rows_of_a(a, parts, exchange), _fetch_columns_of_b(b, parts, exchange)
        else:
            raise RuntimeError(
                f"Adapter `{adapter}` was added to `{self._layer.name}` after its experts were split between ranks. "
                "Add every adapter before `prepare`."
            )
        return a.unflatten(0, (len(b), rank)), b


def _slot_of(factor: nn.Module) -> Slot:
    return Slot(factor, "weight", is_adapter=True)


def _weight_of(factor: Any) -> Tensor:
    return factor.weight


def _by_expert(b: Tensor, num_experts: int) -> Tensor:
    """Turn PEFT's B [out, rank * experts] into [experts, rank, out]."""
    return _Transposed.apply(b).unflatten(0, (b.shape[1] // num_experts, num_experts)).transpose(0, 1)


class _Transposed(torch.autograd.Function):
    """Transposes a matrix in strips. Rows as long as B's collide in the cache, which makes `.T.contiguous()` slow."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        (rows, columns), height = matrix.shape, math.gcd(len(matrix), 16)
        strips = matrix.reshape(rows // height, height, columns).mT.contiguous()
        return strips.transpose(0, 1).reshape(columns, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Transposed.apply(grad)


def _fetch_rows_of_a(a: DTensor, parts: list[range], exchange: Exchange) -> Tensor:
    """Collect the rows of A that belong to this rank's experts: [experts * rank, in]."""
    ranks, rank = exchange.ranks, len(a) // parts[-1].stop
    stored = ranks.parts(len(a))
    needed = [range(experts.start * rank, experts.stop * rank) for experts in parts]
    if stored == needed:
        return local(a)
    sent = [_overlap(stored[ranks.rank], rows) for rows in needed]
    return exchange.send(local(a), sent, [_overlap(rows, needed[ranks.rank]) for rows in stored])


def _fetch_columns_of_b(b: DTensor, parts: list[range], exchange: Exchange) -> Tensor:
    """Collect B for this rank's experts, [experts, out, rank]. Each rank stores some of its rows for all experts."""
    ranks, num_experts = exchange.ranks, parts[-1].stop
    rank = b.shape[1] // num_experts
    rows = [len(part) for part in ranks.parts(len(b))]
    experts = [len(part) for part in parts]
    by_expert = _by_expert(local(b), num_experts).reshape(-1, rank)
    received = [experts[ranks.rank] * count for count in rows]
    pieces = exchange.send(by_expert, [count * rows[ranks.rank] for count in experts], received).split(received)
    return torch.cat([piece.view(experts[ranks.rank], rank, n) for piece, n in zip(pieces, rows, strict=True)], 2).mT


def _overlap(first: range, second: range) -> int:
    return len(range(max(first.start, second.start), min(first.stop, second.stop)))


Delta = Callable[["ParamWrapper", str], Tensor]  # from a wrapper and an adapter's name to what it adds to the weight


class _Weight(nn.Module):
    """Stands for the experts, and returns the weight that they would compute with."""

    def __init__(self, name: str, values: Tensor) -> None:
        super().__init__()
        self._name = name
        self.register_parameter(name, nn.Parameter(values, requires_grad=False))

    def forward(self, _: Tensor) -> Tensor:
        return getattr(self, self._name).clone()


def _require_same_as_peft(layer: str, wrapper: "ParamWrapper", delta: Delta) -> None:
    """Raise unless PEFT adds `delta` to the weight, and only in `_activate_lora`, which the engine replaces."""
    cause = None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            if all(_agrees(wrapper, adapter, delta) for adapter in wrapper.lora_A):
                return
    except Exception as error:  # a changed library fails in whatever way it likes
        cause = error
    raise RuntimeError(
        f"With PEFT {sys.modules['peft'].__version__}, LoRA on `{layer}.{wrapper.parameter_name}` does not compute "
        "what the expert engine would. Install the release of PEFT that accelerate-kt's constraints.txt names, or a "
        "newer accelerate-kt. Or leave the experts out of `target_parameters`."
    ) from cause


def _agrees(wrapper: "ParamWrapper", adapter: str, delta: Delta) -> bool:
    small = _miniature(wrapper, adapter)
    weight, tokens = small.get_param().clone(), torch.zeros(1, 1)
    theirs, ours = small(tokens), weight + delta(small, adapter)
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4 * float(ours.abs().max())):
        return False
    activated: list[list[str]] = []

    def note(adapters: list[str]) -> torch.no_grad:
        activated.append(list(adapters))
        return torch.no_grad()

    ACTIVATE_LORA.install(small, note)
    return torch.equal(small(tokens), weight) and activated == [[adapter]]


def _miniature(wrapper: "ParamWrapper", adapter: str) -> "ParamWrapper":
    """Copy the wrapper with all its settings and only this adapter, active, on random matrices of a few values."""
    generator = torch.Generator().manual_seed(0)
    sizes = {wrapper.in_features: 3, wrapper.out_features: 4}
    experts, *matrix = wrapper.get_param().shape

    def factor(*shape: int) -> nn.ModuleDict:
        linear = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        linear.weight = nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float32))
        return nn.ModuleDict({adapter: linear})

    small, rows = copy.copy(wrapper), len(_weight_of(wrapper.lora_A[adapter]))
    vars(small).update(vars(nn.Module()))  # no hooks, and no children in common
    for name, child in wrapper.named_children():
        small.add_module(name, None if name in ("base_layer", "lora_A", "lora_B") else copy.deepcopy(child))
    vars(small).pop("forward", None)
    weight = torch.randn(experts, *(sizes[size] for size in matrix), generator=generator, dtype=torch.float32)
    small.base_layer = _Weight(wrapper.parameter_name, weight)
    small.in_features, small.out_features = sizes[wrapper.in_features], sizes[wrapper.out_features]
    small.lora_A, small.lora_B = factor(rows, small.in_features), factor(small.out_features, rows)
    small.merged_adapters = []
    small.enable_adapters(True)
    small.set_adapter(adapter)
    return small.eval()
