"""`kt_expert_optimizer: lean`: carries out the user's AdamW for bf16 experts, with 8-bit moments.

The optimizer stays the user's, so its groups, schedulers and `state_dict` work as always. Only the state of these
weights has other keys. kernels/adamw.py describes what they hold.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import AdamW, Optimizer

from accelerate_kt.kernels.adamw import BLOCK, Adam, Moments, adamw_step, decode, encode
from accelerate_kt.moe.layers.lean import by_expert, is_lean, rounding_seed
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.weights.storage import like_shard
from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.optim.step_hooks import Position, step_apart
from accelerate_kt.patches.instances import LEAN_STEPS
from accelerate_kt.utils.host_memory import empty_on_host
from accelerate_kt.utils.record import record_of, update_record

State = dict[str, Any]
_DTYPES = {"exp_avg_ratios": torch.int8, "exp_avg_sq_roots": torch.uint8, "block_scales": torch.bfloat16}
_RATIOS, _ROOTS, _SCALES = _DTYPES


def allow_lean_steps(optimizer: Optimizer) -> None:
    """Make an AdamW step lean weights and load their state. Refuse any other optimizer that has one. Safe to repeat."""
    is_adamw = inspect.unwrap(type(optimizer).step) is inspect.unwrap(AdamW.step) and isinstance(optimizer, AdamW)
    for group in optimizer.param_groups:
        if (not is_adamw or group["amsgrad"]) and any(map(is_lean, group["params"])):
            found = "has `amsgrad` on" if is_adamw else f"is {type(optimizer).__module__}.{type(optimizer).__name__}"
            raise ValueError(
                f"`kt_expert_optimizer` is lean, which carries out plain `torch.optim.AdamW`, but the experts' "
                f"optimizer {found}. Use that AdamW, as Trainer does by default, or set `kt_expert_optimizer` to exact."
            )
    if is_adamw and not record_of(optimizer).get("takes_lean_steps"):
        update_record(optimizer, takes_lean_steps=True)
        optimizer.register_step_pre_hook(_convert_states)
        step_apart(optimizer, is_lean, functools.partial(_step, optimizer))
        _load_without_casting(optimizer)


@functools.cache
def watch_every_optimizer() -> None:
    """Cover optimizers that `prepare` never sees too. On bf16 weights, their own step would round most updates away."""
    LEAN_STEPS.install(lambda optimizer, args, kwargs: allow_lean_steps(optimizer))


def _step(optimizer: Optimizer, parameter: Tensor, position: Position) -> None:
    group, state = optimizer.param_groups[position[0]], optimizer.state[parameter]
    if not state:
        state.update(_zero_moments(parameter), step=torch.zeros((), dtype=torch.float32, device="cpu"))
    state["step"] += 1
    step, betas = int(state["step"]), (float(group["betas"][0]), float(group["betas"][1]))
    adam = Adam.at(step, float(group["lr"]), betas, group["eps"], group["weight_decay"], group["maximize"])
    assert parameter.grad is not None
    grads = by_expert(parameter.grad.contiguous())
    adamw_step(by_expert(parameter), grads, _moments(state), adam, rounding_seed(parameter, step))
    torch.autograd.graph.increment_version(local(parameter))
    update_record(parameter, accumulated=0)


def _zero_moments(parameter: Tensor) -> State:
    shape, (experts, size) = local(parameter).shape, by_expert(parameter).shape
    state = {key: like_shard(empty_on_host(shape, _DTYPES[key]).zero_(), parameter) for key in (_RATIOS, _ROOTS)}
    scales = torch.zeros(experts, -(-size // BLOCK), 2, dtype=_DTYPES[_SCALES], device="cpu")
    if isinstance(parameter, DTensor):
        whole = torch.empty(len(parameter), *scales.shape[1:], device="meta")
        mesh, placements = parameter.device_mesh, parameter.placements
        scales = DTensor.from_local(scales, mesh, placements, shape=whole.shape, stride=whole.stride())
    return state | {_SCALES: scales}


def _moments(state: State) -> Moments:
    return Moments(by_expert(state[_RATIOS]), by_expert(state[_ROOTS]), local(state[_SCALES]))


@torch.no_grad()
def _convert_states(optimizer: Optimizer, *_: object) -> None:
    """Bring loaded state into the form that each weight's step takes, also from a job with the other setting."""
    for parameter, state in optimizer.state.items():
        if _SCALES in state:
            state.update({key: state[key].to(dtype).contiguous() for key, dtype in _DTYPES.items()})
            if isinstance(parameter, DTensor) and not isinstance(scales := state[_SCALES], DTensor):
                mesh, placements = parameter.device_mesh, parameter.placements
                state[_SCALES] = distribute_tensor(scales, mesh, placements, src_data_rank=None).clone()
        if _SCALES in state and not is_lean(parameter):
            state.update(exp_avg=torch.empty_like(parameter), exp_avg_sq=torch.empty_like(parameter))
            moments = _moments({key: state.pop(key) for key in _DTYPES})
            decode(moments, by_expert(state["exp_avg"]), by_expert(state["exp_avg_sq"]))
        elif "exp_avg" in state and is_lean(parameter):
            state.update(_zero_moments(parameter))
            first, second = (by_expert(state.pop(key).contiguous()) for key in ("exp_avg", "exp_avg_sq"))
            encode(_moments(state), first, second, rounding_seed(parameter, 0))


def _load_without_casting(optimizer: Optimizer) -> None:
    """Take the 8-bit moments past `load_state_dict`, whose cast to the weight's dtype would double their memory."""
    kept: dict[nn.Parameter, State] = {}

    def take_out(optimizer: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
        keys, states = [key for group in loaded["param_groups"] for key in group["params"]], dict(loaded["state"])
        kept.clear()
        for key, parameter in zip(keys, parameters_of(optimizer), strict=False):  # torch refuses other sizes
            if _SCALES in states.get(key, ()):
                kept[parameter] = {name: states[key][name].cpu() for name in _DTYPES}
                states[key] = {"step": states[key]["step"]}
        return loaded | {"state": states}

    def put_back(optimizer: Optimizer) -> None:
        while kept:
            parameter, moments = kept.popitem()
            optimizer.state[parameter].update(moments)
        _convert_states(optimizer)

    optimizer.register_load_state_dict_pre_hook(take_out)
    optimizer.register_load_state_dict_post_hook(put_back)
