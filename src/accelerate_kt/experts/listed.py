"""Experts that are a list of small MLPs, called one by one from the model's own routing code.

That code is left as it is, so each rank calls whichever experts it likes, in any order. With several ranks, each call
is therefore a round in which every rank asks for at most one expert and serves the requests for its own. A rank that
has left the enclosing module keeps serving until all have.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accelerate_kt.experts.compute import precision_of
from accelerate_kt.experts.exchange import Exchange, holds_float_tensor
from accelerate_kt.experts.kernel import linear
from accelerate_kt.experts.layer import ExpertLayer, Slot


class _Request(NamedTuple):
    expert: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def _linears(expert: nn.Module) -> list[tuple[str, Any]]:
    return [(name, part) for name, part in expert.named_modules() if type(part).forward is nn.Linear.forward]


def _linear_forward(module: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)


class ListedLayer(ExpertLayer):
    def __init__(self, name: str, module: nn.Module, block: nn.Module) -> None:
        super().__init__(name, module, len(module._modules))
        self.block = block  # the module whose forward pass calls the experts
        self._forwards: list[Callable[[Tensor], Tensor]] = []
        self._exchange: Exchange | None = None
        self._needs_grad = False
        self.require_understood(
            [*module.named_parameters(), *module.named_buffers()], [slot.parameter for slot in self.slots()]
        )

    def slots(self) -> list[Slot]:
        return [
            Slot(part, key, is_adapter="lora_" in name, expert=index)
            for index, expert in enumerate(self.module.children())
            for name, part in _linears(expert)
            for key, _ in part.named_parameters(recurse=False)
        ]

    def take_over(self) -> None:
        for index, expert in enumerate(self.module.children()):
            for _, part in _linears(expert):
                part.forward = functools.partial(_linear_forward, part)
            self._forwards.append(expert.forward)
            expert.forward = functools.partial(self._call, index)
        self.block.register_forward_pre_hook(self._enter_block)
        self.block.register_forward_hook(self._leave_block)

    @torch.compiler.disable
    def _enter_block(self, block: nn.Module, args: Any) -> None:
        if self.ranks is not None:
            self._exchange, self._needs_grad = Exchange(self.ranks, self.name), self.trains()

    @torch.compiler.disable
    def _leave_block(self, block: nn.Module, args: Any, output: Any) -> Any:
        if self._exchange is not None and not holds_float_tensor(output):
            raise TypeError(
                f"The module around `{self.name}` returns a {type(output).__name__}. With experts split between "
                "ranks, make it return a tensor, or a tuple, list or dict that holds one."
            )
        output = self._serve_until_all_arrive(block, output)
        self._exchange = None
        return output

    def finish_rounds_before(self, module: nn.Module) -> None:
        """For a module inside the block that has collectives of its own: a rank that waits in one cannot serve."""
        module.register_forward_pre_hook(self._serve_until_all_arrive, prepend=True)

    @torch.compiler.disable
    def _serve_until_all_arrive(self, module: nn.Module, values: Any) -> Any:
        if self._exchange is None:
            return values
        while any(requests := self._exchange.agree(None)):
            self._serve(self._exchange, requests, None)
        return self._exchange.precede(values)

    @torch.compiler.disable
    def _call(self, expert: int, *args: Any, **kwargs: Any) -> Tensor:
        arguments = [*args, *kwargs.values()]
        if len(arguments) != 1:
            raise TypeError(f"The expert engine needs each expert in `{self.name}` to be called with its tokens alone.")
        (tokens,) = arguments
        inputs = tokens.to(precision_of(tokens)).cpu()
        if self.ranks is None:
            return self._run(expert, inputs).to(tokens.device)
        if self._exchange is None:
            raise RuntimeError(
                f"An expert in `{self.name}` was called from outside its {type(self.block).__name__}. With experts "
                "split between ranks, call that module itself, not its `forward` method or its experts."
            )
        request = _Request(expert, tuple(inputs.shape), inputs.dtype)
        requests = self._exchange.agree(request, inputs.requires_grad or self._needs_grad)
        return self._serve(self._exchange, requests, inputs).to(tokens.device)

    def _run(self, expert: int, inputs: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self._forwards[expert](inputs).to(inputs.dtype)

    def _serve(self, exchange: Exchange, requests: list[Any], inputs: Tensor | None) -> Tensor:
        """One round. Returns the answer to this rank's own request, which is empty if it made none."""
        ranks = exchange.ranks
        nothing = torch.empty(0, device="cpu", dtype=next(filter(None, requests)).dtype)
        own = requests[ranks.rank]
        is_owner = [own is not None and own.expert in part for part in ranks.parts(self.num_experts)]
        served = [r if r is not None and r.expert in self.local_experts else None for r in requests]

        outgoing = nothing if inputs is None else inputs.flatten()
        sizes = [math.prod(request.shape) if request else 0 for request in served]
        incoming = exchange.to_experts(outgoing, [len(outgoing) * owner for owner in is_owner], sizes).split(sizes)
        answers = [
            self._run(request.expert, piece.view(request.shape).clone()) if request else nothing
            for request, piece in zip(served, incoming, strict=True)
        ]

        shapes = [shapes[ranks.rank] for shapes in exchange.agree([answer.shape for answer in answers])]
        flat = torch.cat([answer.flatten() for answer in answers])
        result = exchange.from_experts(flat, [a.numel() for a in answers], [shape.numel() for shape in shapes])
        return result.view(shapes[is_owner.index(True)]) if own else result
