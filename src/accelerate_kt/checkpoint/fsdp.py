"""Upstream's FSDP save and load functions: which calls stay with upstream, and what the others store."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch import Tensor, nn

from accelerate_kt.bnb.find import is_quantized
from accelerate_kt.checkpoint import state_dict
from accelerate_kt.checkpoint import storage as safe_dcp
from accelerate_kt.checkpoint.state_dict import differs_by_rank, find_excluded, frozen_names
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.kt_kernel.rank_local import is_rank_local
from accelerate_kt.kt_kernel.wrappers import kernel_tensors, kernel_wrappers
from accelerate_kt.moe.registry import has_split_experts
from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.patching.upstream import loses_adapter_shards
from accelerate_kt.utils.overriding import shadowed
from accelerate_kt.utils.weight_files import fsdp_files
from accelerate_kt.watchdog.store_barrier import require_all_ranks

_left_out: ContextVar[Collection[Tensor] | None] = ContextVar("left_out", default=None)


@contextmanager
def checkpointing_all_but(left_out: Collection[Tensor]) -> Iterator[None]:
    """Meanwhile we write every model and optimizer, since upstream's writing can fail on rank 0 alone."""
    token = _left_out.set(left_out)
    try:
        yield
    finally:
        _left_out.reset(token)


@dataclass
class Call:
    """Upstream's function with the caller's arguments, and those arguments by upstream's names."""

    upstream: Callable[[], Any]
    fsdp_plugin: Any
    accelerator: Any
    model: nn.Module
    optimizer: Any = None
    input_dir: str = ""
    output_dir: str = ""
    model_index: int = 0
    optimizer_index: int = 0
    adapter_only: bool = False
    use_dcp: bool = True

    def storage(self) -> state_dict.Storage:
        kind, index = ("model", self.model_index) if self.optimizer is None else ("optimizer", self.optimizer_index)
        folder = self.output_dir or self.input_dir
        return state_dict.storage_for(kind, self.model, self.fsdp_plugin, folder, index, self.use_dcp)

    def require_no_code(self) -> None:
        """With KT on, check a sharded folder that may be left to upstream to load. Collective."""
        if self.accelerator.state.kt_config is None or has_split_experts(self.model) or not self.use_dcp:
            return
        kind, index = ("model", self.model_index) if self.optimizer is None else ("optimizer", self.optimizer_index)
        with Ranks().failing_together():
            for folder in (Path(self.input_dir), Path(self.input_dir, fsdp_files(kind, index).sharded)):
                if (folder / ".metadata").exists():
                    safe_dcp.SafeReader(folder).require_plain_values()
                elif any(folder.glob("__*.metadata")):  # torch would fall back on these
                    raise FileNotFoundError(f"{folder / '.metadata'} is missing. Restore it from a good copy.")

    def excluded(self, names: Iterable[str]) -> list[nn.Parameter]:
        """Collective."""
        return find_excluded(self.model, bool(self.adapter_only), names if self.adapter_only else (), True)

    def gathers_quantized(self) -> bool:
        """torch can neither gather FP8 over gloo, nor broadcast the scales of 4-bit weights."""
        return self.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT" and is_quantized(self.model)

    def selects_trainable(self, excluded: list[nn.Parameter]) -> bool:
        """Upstream takes `adapter_only` for PEFT's adapter, and ignores it for any other model."""
        return self.adapter_only and (self.accelerator.state.kt_config is not None or bool(excluded))


def _under_fsdp1(call: Call, names: Iterable[str]) -> Any:
    if call.adapter_only and names:
        raise NotImplementedError("`excluded_parameter_names` needs FSDP2. Set `fsdp_version` to 2.")
    return call.upstream()


def save_model(call: Call, names: Iterable[str]) -> Any:
    if call.fsdp_plugin.fsdp_version != 2:
        return _under_fsdp1(call, names)
    if has_split_experts(call.model):
        require_all_ranks("save a checkpoint")
    model, excluded = call.model, call.excluded(names)
    _require_storable(model, excluded)
    if (left_out := _left_out.get()) is not None and call.use_dcp and not excluded:
        return state_dict.save_model(call.storage(), state_dict.entries_of(model, left_out))
    if call.selects_trainable(excluded):
        # Training can change buffers, so they go in too, but for kt-kernel's stack, which expects parameters alone.
        left_out = [*excluded, *frozen_names(model), *(model.buffers() if kernel_wrappers(model) or excluded else ())]
    elif call.adapter_only and is_peft_model(model):
        if not loses_adapter_shards(call.fsdp_plugin):
            return call.upstream()
        left_out = [*frozen_names(model)]
    elif differs_by_rank(model) or call.gathers_quantized():
        left_out = []
    else:
        return call.upstream()
    return state_dict.save_model(call.storage(), state_dict.entries_of(model, left_out))


def load_model(call: Call, names: Iterable[str]) -> Any:
    call.require_no_code()
    if call.fsdp_plugin.fsdp_version != 2:
        return _under_fsdp1(call, names)
    model, excluded = call.model, call.excluded(names)
    _require_storable(model, excluded)
    if not (differs_by_rank(model) or call.gathers_quantized() or (call.adapter_only and call.use_dcp)):
        return call.upstream()
    storage, entries = call.storage(), state_dict.entries_of(model, excluded)
    specs = storage.open()
    if call.adapter_only:
        saved = {path[0] for path in specs}
        trained = {name for name, value in entries.items() if getattr(value, "requires_grad", False)}
        if _is_in_upstreams_format(call, excluded, saved, trained, set(entries)):
            with shadowed(model, named_parameters=functools.partial(_named_as_in_state_dict, model)):
                return call.upstream()
        _require_trainable_set(storage, model, saved, trained)
        entries = {name: value for name, value in entries.items() if name in saved}
    return state_dict.model_loader(storage, specs, model, entries)()


def _named_as_in_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """PEFT looks up by name how to shard what it loads, and activation checkpointing changes the names."""
    for name, parameter in type(model).named_parameters(model, *args, **kwargs):
        yield name.replace("._checkpoint_wrapped_module", ""), parameter


def _is_in_upstreams_format(
    call: Call, excluded: list[nn.Parameter], saved: set[str], trained: set[str], every: set[str]
) -> bool:
    """Whether upstream should read an `adapter_only` checkpoint. Either of us may have written it."""
    model: Any = call.model
    if is_peft_model(model) and not (trained and trained <= saved):
        from peft import get_peft_model_state_dict

        if saved >= set(get_peft_model_state_dict(model, adapter_name=model.active_adapter)):
            return True
    if differs_by_rank(model) or call.selects_trainable(excluded):
        return False
    if is_peft_model(model) and call.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT":
        return not loses_adapter_shards(call.fsdp_plugin)  # the two formats are one
    return not call.gathers_quantized() and (not trained <= saved or every <= saved)


def _require_trainable_set(storage: state_dict.Storage, model: nn.Module, saved: set[str], trained: set[str]) -> None:
    """Beside that, buffers may have been saved, and so may the whole model. A frozen model takes any of its own."""
    entries = state_dict.entries_of(model)
    parameters = {name for name, value in entries.items() if isinstance(value, nn.Parameter)}
    surplus = (saved - entries.keys()) | (
        set() if parameters <= saved or not trained else (saved & parameters) - trained
    )
    if missing := trained - saved or surplus:
        raise RuntimeError(
            f"The keys in {storage.path} differ from the model's trainable parameters: `{min(missing)}` is "
            f"{'missing' if trained - saved else 'unexpected'}. Set the model up as it was when it was saved."
        )


def _require_storable(model: nn.Module, excluded: list[nn.Parameter]) -> None:
    if any(is_rank_local(p) and p.requires_grad for p in set(model.parameters()) - {*excluded, *kernel_tensors(model)}):
        raise NotImplementedError(
            "A trainable rank-local parameter differs by rank, but a checkpoint holds one copy of it. Pass "
            "`adapter_only=True` with its name in `excluded_parameter_names`, and save it yourself on each rank."
        )


def handle_optimizer(call: Call, action: Callable[..., None]) -> Any:
    if call.input_dir:
        call.require_no_code()
    if call.fsdp_plugin.fsdp_version != 2:
        return call.upstream()
    reshard(call.model)
    shared = {parameter for model in (call.model, *call.accelerator._models) for parameter in model.parameters()}
    with Ranks().failing_together():
        if any(p not in shared or (is_rank_local(p) and p.requires_grad) for p in parameters_of(call.optimizer)):
            raise NotImplementedError(
                "This optimizer holds rank-local tensors, but an FSDP checkpoint has one state for all ranks. "
                "Save and load `optimizer.state_dict()` yourself on each rank."
            )
    if differs_by_rank(call.model) or (_left_out.get() is not None and call.use_dcp):
        return action(call.storage(), call.model, call.optimizer)
    return call.upstream()
