"""The plugin that switches host experts on, and the settings that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from accelerate.utils import DistributedType

from accelerate_kt.config import keys

_SUPPORTED_TYPES = (DistributedType.NO, DistributedType.FSDP)


@dataclass
class KTransformersPlugin:
    """Keeps a model's routed experts in host memory, when passed as `Accelerator(kt_config=...)`.

    Args:
        enabled: The master switch. Defaults to `ACCELERATE_USE_KT`, else false.
        kt_config: A mapping of `kt_*` settings, or kt-kernel's `KTConfig`. It is stored as given. A setting that it
            lacks is read from its `ACCELERATE_KT_*` variable.
        bypass_device_map_check: Accept a `device_map` over several devices for a model that kt-kernel has wrapped.
            Defaults to `ACCELERATE_KT_BYPASS_DEVICE_MAP`, else true.
        skip_device_placement: Never move a model that kt-kernel has wrapped. Defaults to
            `ACCELERATE_KT_SKIP_DEVICE_PLACEMENT`, else true.
        allowed_distributed_types: `NO`, `FSDP` or both.
        require_single_process: Refuse to run on more than one process.
    """

    enabled: bool | None = None
    kt_config: Any = None
    bypass_device_map_check: bool | None = None
    skip_device_placement: bool | None = None
    allowed_distributed_types: tuple[DistributedType, ...] = _SUPPORTED_TYPES
    require_single_process: bool = False

    def __post_init__(self) -> None:
        for key in (keys.ENABLED, keys.BYPASS_DEVICE_MAP_CHECK, keys.SKIP_DEVICE_PLACEMENT):
            given = getattr(self, key.name)
            value = key.from_environment() if given is None else key.read(given, f"`{key.name}`")
            setattr(self, key.name, key.default if value is None else value)
        if unsupported := [kind for kind in self.allowed_distributed_types if kind not in _SUPPORTED_TYPES]:
            raise ValueError(f"`allowed_distributed_types` may hold only NO and FSDP. Remove {unsupported}.")

    def validate_distributed_setup(
        self, distributed_type: DistributedType, *, is_fsdp2: bool, num_processes: int
    ) -> None:
        """Raise `ValueError` unless this is one plain process or FSDP2, within the limits that the plugin sets."""
        if not self.enabled:
            return
        if self.require_single_process and num_processes > 1:
            raise ValueError(
                f"`require_single_process` is set, but there are {num_processes} processes. "
                "Launch with `--num_processes 1`."
            )
        name = DistributedType(distributed_type).value
        is_plain = distributed_type == DistributedType.NO and num_processes == 1
        if not is_plain and not (distributed_type == DistributedType.FSDP and is_fsdp2):
            raise ValueError(
                f"KT runs in one plain process or under FSDP2, but this job is {name.replace('FSDP', 'FSDP1')} with "
                f"{num_processes} processes. Start it with `accelerate launch --use_kt` or `torchrun`, or pass "
                "`fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)` to `Accelerator`."
            )
        if distributed_type not in self.allowed_distributed_types:
            raise ValueError(f"This job is {name}, which `allowed_distributed_types` leaves out. Add it there.")


def settings_of(plugin: KTransformersPlugin) -> keys.Settings:
    """Return the checked settings of a plugin. Those that it lacks come from the variables."""
    given = plugin.kt_config
    if given is None:
        given = {}
    elif isinstance(given, Mapping):
        given = {name: value for name, value in given.items() if name not in keys.PYTHON_ONLY}
    elif hasattr(given, keys.NUM_THREADS.name):  # kt-kernel's KTConfig
        given = {key.name: getattr(given, key.name, None) for key in keys.KEYS if key.reader == "engine"}
        if is_dataclass(policy := given[keys.ACTIVATION_POLICY_KEY.name]):
            given[keys.ACTIVATION_POLICY_KEY.name] = vars(policy)
    return keys.settings_from_environment() | keys.settings_from_mapping(given, "the plugin's `kt_config`")
