from functools import partial
from typing import Any

import torch
from accelerate.utils import operations

from accelerate_kt.distributed.collectives import objects, tensors
from accelerate_kt.distributed.collectives.tensors import map_leaves, map_leaves_at_once
from accelerate_kt.patching.patch import Original, around

PADDING = {
    "why": "On Neuron upstream compiles for every payload length, sends 1 MiB or more, and differs from other devices.",
    "until": "Upstream pads with zeros, cuts on the host and returns what it does on other devices.",
}
PADDING_OFF = {
    "why": f"Reached only with {objects.SWITCH}=0, which asks for torch's own unpadded call.",
    "until": "The padded collectives are dropped.",
}
GATHER = {
    "why": "Empty tensors can fail on backends other than gloo, and dictionaries are paired by position, not by key.",
    "until": "Upstream handles both.",
}


@around(operations, "gather_object", **PADDING)
def gather_object(original: Original, object: Any) -> Any:
    return objects.gather_object(object) if objects.padding_is_on() else original(object)


@around(operations, "broadcast_object_list", **PADDING)
def broadcast_object_list(original: Original, object_list: list[Any], from_process: int = 0) -> list[Any]:
    if objects.padding_is_on():
        return objects.broadcast_object_list(object_list, from_process)
    return original(object_list, from_process)


@around(operations, "_neuron_gather_object", **PADDING_OFF)
def neuron_gather_object(original: Original, object: Any) -> list[Any]:
    return operations._gpu_gather_object(object)


@around(operations, "_neuron_broadcast_object_list", **PADDING_OFF)
def neuron_broadcast_object_list(original: Original, object_list: list[Any], from_process: int = 0) -> list[Any]:
    torch.distributed.broadcast_object_list(object_list, src=from_process)
    return object_list


@around(operations, "_gpu_gather", **GATHER)
def gpu_gather(original: Original, tensor: Any) -> Any:
    return map_leaves_at_once(partial(tensors.gather, original), tensor)


@around(operations, "_tpu_gather", **GATHER)
def tpu_gather(original: Original, tensor: Any) -> Any:
    return map_leaves_at_once(partial(tensors.gather, original), tensor)


@around(
    operations,
    "_gpu_broadcast",
    why="A non-contiguous tensor arrives with wrong values, and dictionaries are paired by position, not by key.",
    until="Upstream handles both.",
)
def gpu_broadcast(original: Original, data: Any, src: int = 0) -> Any:
    return map_leaves(lambda leaf: tensors.broadcast(original, leaf, src), data)


@around(
    operations,
    "_tpu_broadcast",
    why="Inside a list or dictionary the source is forgotten, and rank 0's values are sent.",
    until="Upstream passes `src` down.",
)
def tpu_broadcast(original: Original, tensor: Any, src: int = 0, **kwargs: Any) -> Any:
    return map_leaves(lambda leaf: original(leaf, src, **kwargs), tensor)


@around(
    operations,
    "pad_across_processes",
    why="Padding changes a bool tensor's type on the shorter ranks only; unequal numbers of dimensions hang or abort.",
    until="Upstream keeps the type and exchanges sizes in one fixed shape.",
)
def pad_across_processes(
    original: Original, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False
) -> Any:
    def pad(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
            return tensors.pad_to_longest(leaf, dim, pad_index, pad_first)
        return original(leaf)  # warns or refuses

    return map_leaves(pad, tensor)
