"""The table of KT settings. The plugin, the launch file, the flags, the variables and the docs all come from it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from accelerate_kt.config.values import (
    ACTIVATION_POLICY,
    BOOLEAN,
    EXPERTS_BY_LAYER,
    NUMBER,
    PATTERN,
    TEXT,
    Kind,
    one_of,
    shown,
    suggestion,
    whole_number,
)


@dataclass(frozen=True)
class Key:
    """One setting. `reader` says which part uses it, and its flag and variable follow from its name."""

    name: str
    kind: Kind[Any]
    help: str
    reader: Literal["plugin", "engine", "watchdog", "kt-kernel"] = "kt-kernel"
    default: Any = None
    aliases: tuple[str, ...] = ()
    irregular_flag: str = ""
    irregular_variable: str = ""

    @property
    def option(self) -> str:
        """The launcher's flag, without its dashes."""
        return self.irregular_flag or f"kt_{self.name.removeprefix('kt_')}"

    @property
    def variable(self) -> str:
        """The name of the environment variable."""
        return self.irregular_variable or f"ACCELERATE_{self.option.upper()}"

    def read(self, value: object, source: str) -> Any:
        """Convert a value, or raise a `ValueError` that names its `source`."""
        return self.kind.checked(value, source)

    def from_environment(self) -> Any:
        """Return the variable's value, or None if it is unset or empty."""
        text = os.environ.get(self.variable, "").strip()
        return self.read(text, self.variable) if text else None


Settings = dict[Key, Any]

ENABLED = Key(
    "enabled",
    BOOLEAN,
    "Keep routed experts in host memory and run them on the CPU. A `kt_config:` section with any key implies it.",
    reader="plugin",
    default=False,
    irregular_flag="use_kt",
)
BYPASS_DEVICE_MAP_CHECK = Key(
    "bypass_device_map_check",
    BOOLEAN,
    "Accept a `device_map` over several devices in a distributed run, for a model that kt-kernel has wrapped.",
    reader="plugin",
    default=True,
    irregular_variable="ACCELERATE_KT_BYPASS_DEVICE_MAP",
)
SKIP_DEVICE_PLACEMENT = Key(
    "skip_device_placement",
    BOOLEAN,
    "Never move a model that kt-kernel has wrapped.",
    reader="plugin",
    default=True,
)
NUM_THREADS = Key(
    "kt_num_threads",
    whole_number(1),
    "CPU threads for each rank. Unset, the ranks of a machine share its physical cores evenly.",
    reader="engine",
)
EXPERT_MODULES = Key(
    "kt_expert_modules",
    PATTERN,
    "Matches the whole name of each module that holds a layer's routed experts. Unset, they are found by structure.",
    reader="engine",
)
EXPERT_WEIGHT_FORMAT = Key(
    "kt_expert_weight_format",
    TEXT,  # kt-kernel has further names
    "How frozen experts are stored: `bf16`, `int8`, `nl4` or `int4`. Unset, they stay as their checkpoint has them.",
    reader="engine",
)
EXPERT_CACHE = Key(
    "kt_expert_cache",
    TEXT,
    "A folder on a fast disk. Frozen experts are written there once and mapped, so they need not fit in memory.",
    reader="engine",
)
OFFLOAD_DENSE = Key(
    "kt_offload_dense",
    BOOLEAN,
    "Keep the dense part in host memory too, and bring each layer to the GPU just before it is used.",
    reader="engine",
    default=False,
)
EXPERT_OPTIMIZER = Key(
    "kt_expert_optimizer",
    one_of("exact", "lean"),
    "With `lean`, AdamW trains experts in full at 6 bytes a weight instead of 16: in bf16, with 8-bit moments.",
    reader="engine",
    default="exact",
)
TRAINABLE_EXPERTS = Key(
    "kt_trainable_experts",
    EXPERTS_BY_LAYER,
    "The only experts that train, in full or with LoRA. The others stay frozen. Unset, `requires_grad` alone decides.",
    reader="engine",
)
ACTIVATION_POLICY_KEY = Key(
    "kt_activation_policy",
    ACTIVATION_POLICY,
    "With `cpu: retain`, gradient checkpointing does not run the experts a second time. Only kt-kernel reads `gpu`.",
    reader="engine",
)
EXPERT_DEVICE = Key(
    "kt_expert_device",
    one_of("cpu", "gpu", "auto"),
    "What computes the experts. `gpu` streams them from host memory, and `auto` streams those with many tokens.",
    reader="engine",
    default="cpu",
)
STREAM_THRESHOLD = Key(
    "kt_stream_threshold",
    whole_number(1),
    "Under `auto`, an expert with at least this many tokens is streamed. Unset, it is measured at startup.",
    reader="engine",
)
NUM_GPU_EXPERTS = Key(
    "kt_num_gpu_experts",
    whole_number(0),
    "How many frozen experts of each layer stay on each rank's GPU, and are computed there. It takes the busiest.",
    reader="engine",
    default=0,
)
WATCHDOG = Key(
    "kt_watchdog",
    BOOLEAN,
    "Stop every rank, with the cause, when one fails or hangs. If false, only torch's own timeouts apply.",
    reader="watchdog",
    default=True,
)
TIMEOUT = Key(
    "kt_timeout",
    whole_number(3),
    "Seconds until a job stops whose ranks all wait for each other, or that has a frozen rank. Slow work never counts.",
    reader="watchdog",
    default=45,
)

KEYS = (
    ENABLED,
    NUM_THREADS,
    EXPERT_MODULES,
    EXPERT_WEIGHT_FORMAT,
    EXPERT_CACHE,
    OFFLOAD_DENSE,
    EXPERT_OPTIMIZER,
    TRAINABLE_EXPERTS,
    ACTIVATION_POLICY_KEY,
    EXPERT_DEVICE,
    STREAM_THRESHOLD,
    NUM_GPU_EXPERTS,
    WATCHDOG,
    TIMEOUT,
    BYPASS_DEVICE_MAP_CHECK,
    SKIP_DEVICE_PLACEMENT,
    Key("kt_backend", TEXT, "The kernel, such as AMXBF16."),
    Key("kt_tp_enabled", BOOLEAN, "Split each expert between thread pools."),
    Key("kt_threadpool_count", whole_number(1), "How many thread pools."),
    Key("kt_max_cache_depth", whole_number(1), "Forward passes that can wait for their backward pass."),
    Key("kt_model_max_length", whole_number(1), "The most tokens in one forward pass of one rank."),
    Key("kt_train_mode", one_of("lora", "full", "hybrid"), "What to train in the experts."),
    Key("kt_lora_rank", whole_number(0), "Rank of the experts' adapters.", aliases=("lora_rank",)),
    Key("kt_lora_alpha", NUMBER, "Alpha of the experts' adapters.", aliases=("lora_alpha",)),
    Key("kt_lora_dropout", NUMBER, "Dropout of the experts' adapters."),
    Key("kt_force_fused_expert_lora", BOOLEAN, "Keep the experts' adapters in the kernel, not in PEFT."),
    Key("kt_use_lora_experts", BOOLEAN, "Add small trainable MLPs beside the experts."),
    Key("kt_lora_expert_num", whole_number(0), "How many such MLPs."),
    Key("kt_lora_expert_intermediate_size", whole_number(1), "Their width."),
    Key("kt_weight_lifecycle", one_of("persistent", "ephemeral"), "Whether packed weight files outlive the load."),
    Key("kt_weight_path", TEXT, "Folder of packed expert weights."),
    Key("kt_non_expert_weight_path", TEXT, "Folder of the other weights."),
    Key("kt_expert_checkpoint_path", TEXT, "Checkpoint to read the experts from."),
    Key("kt_skip_expert_loading", BOOLEAN, "Leave the experts out when the model is loaded."),
    Key("kt_share_backward_bb", BOOLEAN, "Share the backward pass's weight buffers between layers."),
)

BY_NAME = {name: key for key in KEYS for name in (key.name, *key.aliases)}

# kt-kernel's fields that have no variable, so they can be given only in Python.
PYTHON_ONLY = (
    "kt_full_weight_grad",
    "kt_share_cache_pool",
    "kt_checkpoint_files",
    "kt_sharded_metadata",
    "kt_wrap_fn",
    "kt_wrap_kwargs",
)


def settings_from_environment() -> Settings:
    """Return the settings whose variables are set."""
    return {key: value for key in KEYS if (value := key.from_environment()) is not None}


def settings_from_mapping(mapping: object, source: str) -> Settings:
    """Check and convert a `kt_config` mapping. A null counts as not given."""
    if not isinstance(mapping, Mapping):
        raise ValueError(f"{source} is {shown(mapping)}, but must hold keys and values, such as `enabled: true`.")
    settings: Settings = {}
    for name, given in mapping.items():
        if name not in BY_NAME:
            remedy = suggestion(str(name), "kt_config", {"kt_config": BY_NAME})
            raise ValueError(f"{source} has an unknown key `{name}`. {remedy}")
        if given is None:
            continue
        key = BY_NAME[name]
        value = key.read(given, f"`{name}` in {source}")
        if settings.setdefault(key, value) != value:
            raise ValueError(f"{source} gives `{key.name}` and `{key.aliases[0]}` different values. Keep only one.")
    return settings
