"""Patches on single objects that lazy expert weights need."""

from accelerate_kt.patching.patch import InstancePatch

PARAMETER_CLASS = InstancePatch(
    "an expert's `nn.Parameter`",
    "__class__",
    why="A weight becomes lazy, or plain again, in place, because an optimizer may already hold the parameter.",
)
STORAGE_CLASS = InstancePatch(
    "the `UntypedStorage` of a lazy parameter",
    "__class__",
    why="Libraries size their files by a storage's `nbytes`, and this one holds no memory.",
)
