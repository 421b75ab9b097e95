"""LoRA on grouped experts, kept as two thin factors. PEFT alone would build a full-size weight at every forward pass.

PEFT stores all E experts' factors in two matrices, A [E * r, in] and B [out, r * E]. Expert `e` has
`A.view(E, r, in)[e]` and `B.view(out, r, E)[:, :, e]`. Each adapter is checked once against PEFT's own forward pass.
"""

import bisect
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accelerate_kt.kernels.grouped_gemm import transposed
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.ops.few_tokens import Adapter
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
        self._active: list[tuple[ParamWrapper, str]] = []  # with the adapter's name, while a pass is inside PEFT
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
        pairs = [
            self._oriented(wrapper, *self._factors(wrapper, adapter, exchange), is_transposed)
            for wrapper, adapter in self._active
            if wrapper.parameter_name == name
        ]
        if not pairs:
            return projection
        if sum(a.shape[1] for a, _ in pairs) % 2:  # the compiled kernel takes bf16 in pairs
            pairs.append((torch.zeros_like(pairs[0][0][:, :1]), torch.zeros_like(pairs[0][1][:, :1])))
        a, b = pairs[0] if len(pairs) == 1 else (torch.cat(factors, 1) for factors in zip(*pairs, strict=True))
        return projection._replace(lora_a=a, lora_b=b.mT)

    def for_few(self, name: str, is_transposed: bool, exchange: Exchange | None, used: list[int]) -> list[Adapter]:
        """Return the active adapters on the weight `name`, as PEFT holds them. Only the `used` experts' are valid."""
        return [
            Adapter(*self._oriented(w, *self._factors(w, adapter, exchange, used), is_transposed), w.scaling[adapter])
            for w, adapter in self._active
            if w.parameter_name == name
        ]

    def rank_on(self, name: str) -> int:
        """Return the total rank of the adapters that are switched on for the weight `name`."""
        wrappers = [wrapper for wrapper in self._wrappers if wrapper.parameter_name == name]
        return sum(wrapper.r.get(adapter, 0) for wrapper in wrappers for adapter in wrapper.active_adapters)

    @staticmethod
    def _oriented(wrapper: "ParamWrapper", a: Tensor, b: Tensor, is_transposed: bool) -> tuple[Tensor, Tensor]:
        """Order PEFT's A and B as the factor that meets a projection's input, and the one that gives its output."""
        return (a, b) if wrapper._did_swap_in_out_features != is_transposed else (b, a)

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
        right, left = self._oriented(wrapper, *self._factors(wrapper, adapter, exchange), False)
        return left.float().mT @ right.float()

    def _factors(
        self, wrapper: "ParamWrapper", adapter: str, exchange: Exchange | None, used: list[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's part of A and of B, each as [experts, rank, length]. B is scaled, and its rows contiguous.

        Given the `used` experts, B is left as it is instead, and only their part of it is valid.
        """
        layer, factors = self._layer, (wrapper.lora_A[adapter], wrapper.lora_B[adapter])
        if not (exchange is None or all(isinstance(_weight_of(factor), DTensor) for factor in factors)):
            raise RuntimeError(
                f"Adapter `{adapter}` was added to `{layer.name}` after its experts were split between ranks. "
                "Add every adapter before `prepare`."
            )
        parts = [layer.local_experts] if exchange is None else exchange.ranks.parts(layer.num_experts)
        scale = wrapper.scaling[adapter] if used is None else 1
        if not (splits := [layer.splits[slot] for slot in map(_slot_of, factors) if slot in layer.splits]):
            return _own([*map(_weight_of, factors)], scale, parts, exchange, used)
        chosen, own = splits[0].selection.experts, layer.local_experts
        rows = [range(bisect.bisect_left(chosen, p.start), bisect.bisect_left(chosen, p.stop)) for p in parts]
        places = torch.tensor([e - own.start for e in chosen if e in own], dtype=torch.long, device="cpu")
        frozen = _own([split.frozen.parameter for split in splits], scale, parts, exchange)
        trained = _own([*map(_weight_of, factors)], scale, rows, exchange)
        a, b = (rest.to(part.dtype).index_copy(0, places, part) for rest, part in zip(frozen, trained, strict=True))
        return a, b


def _own(
    factors: Sequence[Tensor],
    scale: float,
    parts: list[range],
    exchange: Exchange | None,
    used: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Do what `_factors` does, given each rank's experts in `parts`, out of those that the factors hold."""
    (a, b), count = factors, parts[-1].stop
    rank = a.shape[0] // count
    if exchange is None:
        b = _by_expert(b, count, scale) if used is None else b.view(-1, rank, count).permute(2, 1, 0)
    else:
        a, b = _fetch_rows_of_a(a, parts, exchange), _fetch_columns_of_b(b, scale, parts, exchange, used)
    return a.view(b.shape[0], rank, a.shape[1]), b


def _slot_of(factor: nn.Module) -> Slot:
    return Slot(factor, "weight", is_adapter=True)


def _weight_of(factor: Any) -> Tensor:
    return factor.weight


def _by_expert(b: Tensor, num_experts: int, scale: float) -> Tensor:
    """Turn PEFT's B [out, rank * experts] into [experts, rank, out], times `scale`."""
    return _Transposed.apply(b, scale).unflatten(0, (b.shape[1] // num_experts, num_experts)).transpose(0, 1)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return transposed(matrix.contiguous(), scale).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Transposed.apply(grad, ctx.scale), None


def _fetch_rows_of_a(a: Tensor, parts: list[range], exchange: Exchange) -> Tensor:
    """Collect the rows of A that belong to this rank's experts: [experts * rank, in]."""
    ranks, rank = exchange.ranks, len(a) // parts[-1].stop
    stored = ranks.parts(len(a))
    needed = [range(experts.start * rank, experts.stop * rank) for experts in parts]
    if stored == needed:
        return local(a)
    sent = [_overlap(stored[ranks.rank], rows) for rows in needed]
    return exchange.send(local(a), sent, [_overlap(rows, needed[ranks.rank]) for rows in stored])


def _fetch_columns_of_b(
    b: Tensor, scale: float, parts: list[range], exchange: Exchange, used: list[int] | None
) -> Tensor:
    """Collect B for this rank's experts, [experts, rank, out]. Each rank stores some of its rows for all experts."""
    ranks, num_experts, own = exchange.ranks, parts[-1].stop, parts[exchange.ranks.rank]
    rank, rows = b.shape[1] // num_experts, [len(part) for part in ranks.parts(len(b))]
    if used is None:
        sent, experts = _by_expert(local(b), num_experts, scale), [len(part) for part in parts]
    else:
        sent = local(b).view(-1, rank, num_experts)[:, :, used].permute(2, 1, 0)
        experts = [sum(expert in part for expert in used) for part in parts]
    received = [experts[ranks.rank] * count for count in rows]
    pieces = exchange.send(sent.reshape(-1, rank), [n * rows[ranks.rank] for n in experts], received).split(received)
    whole = torch.cat([piece.view(experts[ranks.rank], rank, n) for piece, n in zip(pieces, rows, strict=True)], 2)
    if used is None:
        return whole
    places = torch.tensor([expert - own.start for expert in used if expert in own], dtype=torch.long, device="cpu")
    return whole.new_empty(len(own), rank, len(b)).index_copy_(0, places, whole)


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
