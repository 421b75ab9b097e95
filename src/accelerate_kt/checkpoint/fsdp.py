"""`save_fsdp_model` and its three siblings: which calls stay with upstream, and what the others store or load."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import FullyShardedDataParallelPlugin, is_peft_model
from torch import nn

from accelerate_kt.bnb.find import is_quantized
from accelerate_kt.checkpoint import optimizer, state_dict
from accelerate_kt.checkpoint.plan import CheckpointPlan
from accelerate_kt.checkpoint.state_dict import differs_by_rank, find_excluded, frozen_parameters
from accelerate_kt.checkpoint.storage import FullFile, ShardedFolder, Storage, map_torch_file, reading_safely
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.kt_kernel.rank_local import is_rank_local
from accelerate_kt.kt_kernel.wrappers import kernel_tensors, kernel_wrappers
from accelerate_kt.moe.registry import has_split_experts
from accelerate_kt.optim.parameters import parameters_of
from accelerate_kt.patches.instances import LOAD_FSDP_OPTIMIZER, NAMED_PARAMETERS, SAVE_FSDP_MODEL, SAVE_FSDP_OPTIMIZER
from accelerate_kt.patching.patch import Original
from accelerate_kt.patching.upstream import loses_adapter_shards
from accelerate_kt.utils.weight_files import fsdp_files
from accelerate_kt.watchdog.store_barrier import require_all_ranks


@dataclass
class Call:
    """One call of upstream's FSDP save or load functions, with its arguments under upstream's names."""

    upstream: Original  # makes the call unchanged
    fsdp_plugin: FullyShardedDataParallelPlugin
    accelerator: Accelerator
    model: nn.Module
    optimizer: AcceleratedOptimizer = None
    input_dir: str = ""
    output_dir: str = ""
    model_index: int = 0
    optimizer_index: int = 0
    adapter_only: bool = False
    use_dcp: bool = True
    excluded_parameter_names: Iterable[str] = ()
    weights_only: bool = True

    @classmethod
    def of(cls, function: Original, args: Sequence[Any], kwargs: dict[str, Any], **extra: Any) -> "Call":
        """Bind a caller's arguments to `function`. `extra` holds those that it does not take."""
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        return cls(functools.partial(function, *args, **kwargs), **given, **extra)

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin.fsdp_version == 2

    @property
    def is_full(self) -> bool:
        return self.fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"

    def storage(self) -> Storage:
        """Return the file or folder in which upstream would keep this state."""
        kind, index = ("model", self.model_index) if self.optimizer is None else ("optimizer", self.optimizer_index)
        folder, files = Path(self.output_dir or self.input_dir), fsdp_files(kind, index)
        ranks = state_dict.ranks_of(self.model)
        if self.is_full:
            map_file = map_torch_file if self.optimizer is None else optimizer.map_optimizer_file
            return FullFile(folder / files.full, ranks, map_file)
        if not self.use_dcp:
            raise ValueError("This model cannot be stored with `use_dcp=False`. Leave it out, or use FULL_STATE_DICT.")
        return ShardedFolder(folder if folder.name == files.sharded else folder / files.sharded, kind, ranks)

    def excluded(self) -> list[nn.Parameter]:
        """Return the parameters that the caller excludes, and raise if the rest cannot be stored. Collective."""
        model, names = self.model, self.excluded_parameter_names if self.adapter_only else ()
        excluded = find_excluded(model, bool(self.adapter_only), names, is_collective=True)
        stored = set(model.parameters()) - {*excluded, *kernel_tensors(model)}
        if any(is_rank_local(parameter) and parameter.requires_grad for parameter in stored):
            raise NotImplementedError(
                "A trainable rank-local parameter differs by rank, but a checkpoint holds one copy of it. Pass "
                "`adapter_only=True` with its name in `excluded_parameter_names`, and save it yourself on each rank."
            )
        return excluded

    def gathers_quantized(self) -> bool:
        """Return whether torch would have to gather FP8 over gloo or broadcast 4-bit scales, which it cannot."""
        return self.is_full and is_quantized(self.model)

    def selects_trainable(self, excluded: list[nn.Parameter]) -> bool:
        """Return whether `adapter_only` selects every trainable parameter, and not only PEFT's adapter."""
        return self.adapter_only and (self.accelerator.state.kt_config is not None or bool(excluded))

    def run_upstream(self) -> Any:
        """Leave the call to upstream, but let no load run code from a sharded checkpoint."""
        if not self.is_fsdp2 and self.adapter_only and self.excluded_parameter_names:
            raise NotImplementedError("`excluded_parameter_names` needs FSDP2. Set `fsdp_version` to 2.")
        with reading_safely(Ranks(), self.weights_only):
            return self.upstream()


@contextmanager
def saving_by_plan(plans: Sequence[CheckpointPlan], caller: ModuleType) -> Iterator[None]:
    """Bind a plan for each model into the FSDP save functions that the module `caller` has imported.

    We then write every model and optimizer ourselves, since upstream's write can fail on rank 0 alone.
    """
    save_fsdp_model, save_fsdp_optimizer = caller.save_fsdp_model, caller.save_fsdp_optimizer

    def save_planned_model(*args: Any, **kwargs: Any) -> None:
        call = Call.of(save_fsdp_model, args, kwargs)
        save_model(call, plans[call.model_index])

    def save_planned_optimizer(*args: Any, **kwargs: Any) -> None:
        save_optimizer(Call.of(save_fsdp_optimizer, args, kwargs), is_planned=True)

    with SAVE_FSDP_MODEL.during(caller, save_planned_model), SAVE_FSDP_OPTIMIZER.during(caller, save_planned_optimizer):
        yield


def trusting_optimizers(caller: ModuleType) -> AbstractContextManager[None]:
    """Let the `load_fsdp_optimizer` that the module `caller` has imported unpickle any value, as the user has asked."""
    upstream = inspect.unwrap(caller.load_fsdp_optimizer)

    def load_trusted(*args: Any, **kwargs: Any) -> object:
        return load_optimizer(Call.of(upstream, args, kwargs, weights_only=False))

    return LOAD_FSDP_OPTIMIZER.during(caller, load_trusted)


def save_model(call: Call, plan: CheckpointPlan | None = None) -> None:
    """Run `save_fsdp_model`: by the plan, or else by the caller's selection. Collective."""
    if not call.is_fsdp2:
        return call.run_upstream()
    if has_split_experts(call.model):
        require_all_ranks("save a checkpoint")
    excluded = call.excluded()
    entries = plan.entries() if plan and call.use_dcp and not excluded else _selected_entries(call, excluded)
    if entries is None:
        return call.run_upstream()
    return state_dict.save_model(call.storage(), entries)


def _selected_entries(call: Call, excluded: list[nn.Parameter]) -> dict[str, Any] | None:
    """Return the entries that the caller's arguments select, or None if upstream can store them."""
    model = call.model
    if call.selects_trainable(excluded):
        # Training can change buffers, so they go in too, but for kt-kernel's stack, which expects parameters alone.
        buffers = model.buffers() if kernel_wrappers(model) or excluded else ()
        return state_dict.entries_of(model, [*excluded, *frozen_parameters(model), *buffers])
    if call.adapter_only and is_peft_model(model):
        needs_us = loses_adapter_shards(call.fsdp_plugin)
        return state_dict.entries_of(model, frozen_parameters(model)) if needs_us else None
    return state_dict.entries_of(model) if differs_by_rank(model) or call.gathers_quantized() else None


def load_model(call: Call) -> object:
    """Run `load_fsdp_model`, on files that either we or upstream wrote. Collective."""
    if not call.is_fsdp2:
        return call.run_upstream()
    model, excluded = call.model, call.excluded()
    if not (differs_by_rank(model) or call.gathers_quantized() or (call.adapter_only and call.use_dcp)):
        return call.run_upstream()
    storage, entries = call.storage(), state_dict.entries_of(model, excluded)
    specs = storage.open()
    if call.adapter_only:
        saved = {path[0] for path in specs}
        trained = {name for name, value in entries.items() if getattr(value, "requires_grad", False)}
        if _has_upstream_format(call, excluded, saved, trained, set(entries)):
            with NAMED_PARAMETERS.during(model, functools.partial(_named_as_in_state_dict, model)):
                return call.run_upstream()
        _require_trainable_set(storage, model, saved, trained)
        entries = {name: value for name, value in entries.items() if name in saved}
    return state_dict.model_loader(storage, specs, model, entries)()


def _named_as_in_state_dict(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in type(model).named_parameters(model, *args, **kwargs):
        yield name.replace("._checkpoint_wrapped_module", ""), parameter


def _has_upstream_format(
    call: Call, excluded: list[nn.Parameter], saved: set[str], trained: set[str], every: set[str]
) -> bool:
    """Return whether the `saved` keys of an `adapter_only` checkpoint are those that upstream writes."""
    model: Any = call.model  # PEFT is optional
    if is_peft_model(model) and not (trained and trained <= saved):
        from peft import get_peft_model_state_dict

        if saved >= set(get_peft_model_state_dict(model, adapter_name=model.active_adapter)):
            return True
    if differs_by_rank(model) or call.selects_trainable(excluded):
        return False
    if is_peft_model(model) and call.is_full:
        return not loses_adapter_shards(call.fsdp_plugin)  # the two formats are one
    return not call.gathers_quantized() and (not trained <= saved or every <= saved)


def _require_trainable_set(storage: Storage, model: nn.Module, saved: set[str], trained: set[str]) -> None:
    """Raise unless the saved parameters are the trainable ones, or all. A frozen model takes any of its own."""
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


def save_optimizer(call: Call, is_planned: bool = False) -> None:
    """Run `save_fsdp_optimizer`. Collective."""
    if call.is_fsdp2:
        _require_shared_state(call)
        if differs_by_rank(call.model) or (is_planned and call.use_dcp):
            return optimizer.save_optimizer(call.storage(), call.model, call.optimizer)
    return call.run_upstream()


def load_optimizer(call: Call) -> object:
    """Run `load_fsdp_optimizer`. Collective."""
    if call.is_fsdp2:
        _require_shared_state(call)
        if differs_by_rank(call.model):
            return optimizer.optimizer_loader(call.storage(), call.model, call.optimizer)()
    return call.run_upstream()


def _require_shared_state(call: Call) -> None:
    reshard(call.model)
    shared = {parameter for model in (call.model, *call.accelerator._models) for parameter in model.parameters()}
    with Ranks().failing_together():
        if any(p not in shared or (is_rank_local(p) and p.requires_grad) for p in parameters_of(call.optimizer)):
            raise NotImplementedError(
                "This optimizer holds rank-local tensors, but an FSDP checkpoint has one state for all ranks. "
                "Save and load `optimizer.state_dict()` yourself on each rank."
            )
