"""Experts in a `ModuleList`: small MLPs that the model's own routing code calls one by one.

That code is left as it is, so each rank calls whichever experts it likes, in any order. With several ranks, each call
is therefore a round in which every rank asks for at most one expert and serves the requests for its own. A rank that
has left the enclosing module keeps serving until all have.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from accelerate_kt.kernels.precision import precision_of, without_autocast
from accelerate_kt.moe.layers.base import ExpertLayer, Slot
from accelerate_kt.moe.layers.gpu_only_code import REFUSALS, drop_hub_kernels, gpu_device
from accelerate_kt.moe.layers.placement import keep_on_host, remove_offload_hooks
from accelerate_kt.moe.ops.autograd import Options, linear
from accelerate_kt.moe.ops.mlp import Projection
from accelerate_kt.moe.ops.recompute import ActivationCache
from accelerate_kt.moe.ops.streaming import Resident, Streamer
from accelerate_kt.moe.ops.transfer import transfer
from accelerate_kt.moe.parallel.dispatcher import Exchange, holds_float_tensor
from accelerate_kt.moe.weights.storage import local_weights
from accelerate_kt.patches.instances import EXPERT_FORWARD, EXPERT_LINEAR_FORWARD
from accelerate_kt.patching.checks import marker

T = TypeVar("T")


class _Request(NamedTuple):
    """One rank's call of an expert, with the shape and dtype of its tokens."""

    expert: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def _linears(expert: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, part) for name, part in expert.named_modules() if type(part).forward is nn.Linear.forward]


class ModuleListExperts(ExpertLayer):
    """Runs the linear layers of each expert on the engine. The rest of an expert's code runs as it is."""

    def __init__(self, name: str, module: nn.Module, block: nn.Module) -> None:
        super().__init__(name, module, len(module._modules))
        self.block = block  # the module whose forward pass calls the experts
        self._linears: dict[nn.Module, Callable[..., Tensor]] = {}  # the forward passes that the engine gave them
        self._calls: dict[nn.Module, functools.partial[Tensor]] = {}  # and those that it gave the experts
        self._runs_on_host: dict[tuple[object, ...], bool] = {}  # by an expert's code
        self._is_running = self._is_trying = self._uses_most = False
        self._exchange: Exchange | None = None
        self._needs_grad = False
        self._streamer: Streamer | None = None  # for the expert that is running
        self._residents: dict[Slot, Resident] = {}
        self._tokens, self._loads = 0, np.zeros((2, self.num_experts), np.int64)  # of this pass: this rank's, and all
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

    def take_over(self, lora_wrappers: list[nn.Module]) -> None:
        if not self._calls:
            self.block.register_forward_pre_hook(self._enter_block)
            self.block.register_forward_hook(self._leave_block)
        bases = {slot.module: slot for slot in self.matrix_slots()}
        for slot in self.slots():
            if slot.name == "weight" and slot.module not in self._linears:
                self._linears[slot.module] = functools.partial(self._linear, slot, ActivationCache())
                EXPERT_LINEAR_FORWARD.install(slot.module, self._linears[slot.module])
        for part in self.module.modules():
            if hasattr(type(part), "merge") and (base := getattr(part, "base_layer", None)) in bases:
                self.upcast_before_merging(part, [bases[base]])
        self._take_back()

    def separate(self, experts: list[int]) -> list[Slot]:
        return [slot for slot in self.slots() if slot.expert not in experts]

    @contextmanager
    def watching_routing(self, watch: Callable[[Tensor], None]) -> Iterator[None]:
        def before_call(index: int, expert: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            watch(torch.full(([*args, *kwargs.values()][0].shape[:-1].numel(), 1), index, device="cpu"))

        with ExitStack() as hooks:
            for index, expert in enumerate(self.module.children()):
                hook = functools.partial(before_call, index)
                hooks.enter_context(expert.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _take_back(self) -> None:
        """Wrap whatever is now each expert's `forward`, since another library can replace it at any time."""
        if any(marker(part, "_hf_hook") for part in self._linears):
            with torch.inference_mode(False):
                remove_offload_hooks(self.module.modules())
                keep_on_host(self.slots())
        for part, forward in self._linears.items():
            takes_hub_kernels = hasattr(type(part), "kernel_layer_name")
            if takes_hub_kernels and not isinstance(part.forward, functools.partial):
                EXPERT_LINEAR_FORWARD.install(part, forward)
        for index, expert in enumerate(self.module.children()):
            if expert.forward is not self._calls.get(expert):
                self._calls[expert] = functools.partial(self._call, index, expert.forward)
                EXPERT_FORWARD.install(expert, self._calls[expert])

    def _linear(self, slot: Slot, cache: ActivationCache, input: Tensor) -> Tensor:
        if self._is_trying:
            return input.new_zeros(*input.shape[:-1], len(slot.parameter))
        bias: Any = slot.module.bias
        projection = Projection(local_weights(self.weight_for_pass(slot)), None if bias is None else bias[None])
        placed = input.cpu() if self._streamer is None else input
        options = Options(self._streamer, cache if self.caches_activations else None)
        if self._streamer is not None and not slot.parameter.requires_grad:
            options = options._replace(resident=self._residents.get(slot))
        return linear(placed, projection, options).to(input.device)

    def trial(self, tokens: int, dtype: torch.dtype, streamer: Streamer | None) -> list[Tensor]:
        own = [slot for slot in self.slots() if slot.expert in self.local_experts and slot.name == "weight"]
        held = [slot.parameter for slot in own if not slot.is_adapter]
        alike = [weight for weight in held if weight.shape == held[0].shape][: self._trial_size(held[0].numel())]
        rank = max((min(slot.parameter.shape) for slot in own if slot.is_adapter), default=0)
        chosen = [self._as_in_job(local_weights(each.detach()), 1, each.requires_grad, rank) for each in alike]

        def on(inputs: Tensor, bias: Tensor) -> Tensor:
            return torch.stack([linear(inputs, each._replace(bias=bias), Options(streamer)) for each in chosen]).mean(0)

        return self._run_trial(on, chosen, tokens, dtype, streamer)

    def frozen_experts(self) -> list[int]:
        trained = {slot.expert for slot in self.matrix_slots() if slot.parameter.requires_grad}
        return [expert for expert in self.local_experts if expert not in trained]

    def keep_on_gpu(self, experts: list[int]) -> None:
        assert self.streamer is not None
        # No later pass corrects the choice: one that checkpointing replays must find each expert where it was.
        self.gpu_experts, self.awaits_routing = experts, False
        self._residents = {slot: Resident(self.streamer, [0]) for slot in self.matrix_slots() if slot.expert in experts}
        for slot, resident in self._residents.items():
            resident.hold([local_weights(slot.parameter)])

    @torch.compiler.disable
    def _enter_block(self, block: nn.Module, args: tuple[object, ...]) -> None:
        self._take_back()
        self.freeze_unchosen()
        self.usage.begin_pass()
        self._tokens = next((each.shape[:-1].numel() for each in args if isinstance(each, Tensor)), 0)
        self._loads[:] = 0
        # As for grouped experts, but the block's top-k is unknown.
        self._uses_most = any(isinstance(t, Tensor) and t.shape[:-1].numel() >= self.num_experts for t in args)
        if self._uses_most:
            self.prefetcher.before_forward()
        if self.ranks is not None:
            self._exchange = Exchange(self.ranks, self.name, tokens_on_device=self.streamer is not None)
            self._needs_grad = self.trains()

    @torch.compiler.disable
    def _leave_block(self, block: nn.Module, args: object, output: T) -> T:
        if self._exchange is not None and not holds_float_tensor(output):
            raise TypeError(
                f"The module around `{self.name}` returns a {type(output).__name__}. With experts split between "
                "ranks, make it return a tensor, or a tuple, list or dict that holds one."
            )
        output = self._serve_until_all_arrive(block, output)
        self._exchange = None
        self.usage.add(self._tokens, own := self._loads[0], own if self.ranks is None else self._loads[1])
        hidden_states = output[0] if isinstance(output, tuple | list) and output else output
        if self._uses_most and isinstance(hidden_states, Tensor):
            self.prefetcher.before_backward_of(hidden_states)
        return output

    def finish_rounds_before(self, module: nn.Module) -> None:
        """Serve all open requests before `module` runs: a rank that waits in its collectives could not serve."""
        module.register_forward_pre_hook(self._serve_until_all_arrive, prepend=True)

    @torch.compiler.disable
    def _serve_until_all_arrive(self, module: nn.Module, values: T) -> T:
        if self._exchange is None:
            return values
        while any(requests := self._exchange.agree(None)):
            self._serve(self._exchange, requests, None)
        return self._exchange.precede(values)

    @torch.compiler.disable
    def _call(self, expert: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self._is_running:  # from a wrapper that was put around an earlier `_call`
            return forward(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        if len(arguments) != 1:
            raise TypeError(f"The expert engine needs each expert in `{self.name}` to be called with its tokens alone.")
        (tokens,) = arguments
        self._loads[0, expert] += tokens.shape[:-1].numel()
        if self.ranks is None:
            return self._run(expert, tokens.to(precision_of(tokens)))
        (inputs,) = transfer(self.token_device, tokens.to(precision_of(tokens)))
        if self._exchange is None:
            raise RuntimeError(
                f"An expert in `{self.name}` was called from outside its {type(self.block).__name__}. With experts "
                "split between ranks, call that module itself, not its `forward` method or its experts."
            )
        request = _Request(expert, tuple(inputs.shape), inputs.dtype)
        requests = self._exchange.agree(request, inputs.requires_grad or self._needs_grad)
        return transfer(tokens.device, self._serve(self._exchange, requests, inputs))[0]

    def _run(self, expert: int, inputs: Tensor) -> Tensor:
        is_streamed = self.streamer is not None and inputs.shape[:-1].numel() >= max(self.streamer.threshold, 1)
        is_streamed |= expert in self.gpu_experts and inputs.numel() > 0
        module = list(self.module.children())[expert]
        self._streamer, self._is_running = self.streamer if is_streamed else None, True
        try:
            (placed,) = transfer(self._place_for(module, inputs), inputs)
            with without_autocast(placed):
                return transfer(inputs.device, module.forward(placed).to(inputs.dtype))[0]
        finally:
            self._streamer, self._is_running = None, False

    def _place_for(self, expert: nn.Module, inputs: Tensor) -> torch.device:
        """Choose the device for the expert's own code. If that needs a GPU, only its linear layers come to the host."""
        if self._streamer is not None:
            return self._streamer.device
        if (device := gpu_device()) is None:
            return torch.device("cpu")
        drop_hub_kernels(expert)
        code = tuple((type(part).forward, vars(part).get("forward")) for part in expert.modules())
        if code not in self._runs_on_host:
            self._runs_on_host[code] = self._try_on_host(expert, inputs)
        return torch.device("cpu") if self._runs_on_host[code] else device

    def _try_on_host(self, expert: nn.Module, like: Tensor) -> bool:
        token = torch.zeros(*[1] * (like.ndim - 1), like.shape[-1], dtype=like.dtype, device="cpu")
        self._is_trying = True
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), without_autocast(token):
                expert.forward(token)
        except REFUSALS:
            return False
        finally:
            self._is_trying = False
        return True

    def _serve(self, exchange: Exchange, requests: Sequence[_Request | None], inputs: Tensor | None) -> Tensor:
        """Run one round of requests. Returns the outputs for this rank's own `inputs`, or an empty tensor."""
        ranks = exchange.ranks
        nothing = torch.empty(0, device=self.token_device, dtype=next(filter(None, requests)).dtype)
        own = requests[ranks.rank]
        for each in filter(None, requests):
            self._loads[1, each.expert] += math.prod(each.shape[:-1])
        is_owner = [own is not None and own.expert in part for part in ranks.parts(self.num_experts)]
        served = [r if r is not None and r.expert in self.local_experts else None for r in requests]

        outgoing = nothing if inputs is None else inputs.flatten()
        sizes = [math.prod(request.shape) if request else 0 for request in served]
        incoming = exchange.dispatch(outgoing, [len(outgoing) * owner for owner in is_owner], sizes).split(sizes)
        answers = [
            self._run(request.expert, piece.view(request.shape).clone()) if request else nothing
            for request, piece in zip(served, incoming, strict=True)
        ]

        shapes = [shapes[ranks.rank] for shapes in exchange.agree([answer.shape for answer in answers])]
        flat = torch.cat([answer.flatten() for answer in answers])
        result = exchange.combine(flat, [a.numel() for a in answers], [shape.numel() for shape in shapes])
        return result.view(shapes[is_owner.index(True)]) if own else result
