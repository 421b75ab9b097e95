"""Sharding 4-bit and FP8 weights with FSDP2, as frozen parameters that are gathered byte for byte."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import is_torch_version
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, distribute_tensor

from accelerate_kt.bnb.find import four_bit_layers, quantized_tensors
from accelerate_kt.bnb.layers import (
    freeze,
    keep_bias_in_place,
    make_4bit,
    merge_through,
    prepare_4bit_layers,
    quantize_or_allocate,
    take_scales_of_rank_0,
)
from accelerate_kt.bnb.state_dict import keep_scales_in_state_dict
from accelerate_kt.fsdp2.units import managed_parameters
from accelerate_kt.kt_kernel.rank_local import is_rank_local
from accelerate_kt.patches.instances import FOUR_BIT_WEIGHT_CLASS, QUANTIZED_FSDP_PARAM_CLASS
from accelerate_kt.patching.patch import activate

if TYPE_CHECKING:
    from accelerate import Accelerator

    from accelerate_kt.bnb.find import FourBitLayer


@contextmanager
def quantized_weights(accelerator: "Accelerator", model: nn.Module) -> Iterator[set[nn.Parameter]]:
    """Present quantized weights as ordinary frozen parameters while the block broadcasts and shards the model.

    Yields the parameters that torch cannot shard, for the caller to leave whole. Every rank must enter it.
    """
    places = [
        (m, name)
        for m, name in quantized_tensors(model)
        if name in m._parameters and not is_rank_local(getattr(m, name))
    ]
    if not places:
        yield set()
        return
    prepare_4bit_layers(model, is_sharded=True)
    layers = {name: layer for name, layer in four_bit_layers(model).items() if not is_rank_local(layer.weight)}
    quantize_or_allocate(layers, accelerator.device)
    for layer in layers.values():
        # Upstream skips half of its work if it sees a `Params4bit`. In place, since an optimizer may hold it.
        FOUR_BIT_WEIGHT_CLASS.install(layer.weight, nn.Parameter)
        del layer.weight.quant_state
    parameters = [getattr(*place) for place in places]
    freeze(parameters)
    unshardable = {parameter for parameter in parameters if not _can_shard(parameter)}
    del parameters  # or the whole weights would outlive their sharding

    yield unshardable

    _gather_as_bytes(model, [getattr(*place) for place in places])
    for layer in layers.values():
        if is_rank_local(layer.weight):  # ignored, and found to differ by rank
            layer.quant_state.to(layer.weight.device)
        else:
            take_scales_of_rank_0(layer, accelerator.device)
        if not isinstance(layer.weight, DTensor):
            make_4bit(layer)
        keep_bias_in_place(layer)
    keep_scales_in_state_dict(model, layers.values())
    merge_through(model, _gathered)
    activate("transformers.quantized")
    activate("peft")


def _can_shard(parameter: nn.Parameter) -> bool:
    return parameter.ndim > 0 and (parameter.is_floating_point() or _torch_shards_integers())


def _torch_shards_integers() -> bool:
    return is_torch_version(">=", "2.13.0")


@contextmanager
def _gathered(adapter: nn.Module, layer: "FourBitLayer") -> Iterator[None]:
    """Gather the parameters of one PEFT layer, and write its 4-bit layer back into the shards afterward."""
    adapter.state_dict()  # FSDP2 puts the shards back, if a forward pass has left gathered copies
    shards: dict[tuple[nn.Module, str], Any] = {
        (module, name): parameter
        for module in adapter.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(parameter, DTensor)
    }
    for (module, name), shard in shards.items():
        whole = shard.detach().to(shard.device_mesh.device_type).full_tensor()
        module._parameters[name] = nn.Parameter(whole, requires_grad=False)
    make_4bit(layer)
    try:
        yield
        for (module, name), shard in shards.items():
            if module is layer:
                whole = getattr(layer, name).data.to(shard.dtype)
                part = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
                shard.detach().to_local().copy_(part.to_local())
    finally:
        for (module, name), shard in shards.items():
            module._parameters[name] = shard


def _gather_as_bytes(model: nn.Module, parameters: list[Tensor]) -> None:
    wanted = set(map(id, parameters))
    for managed in managed_parameters(model):
        if id(managed.sharded_param) in wanted:
            QUANTIZED_FSDP_PARAM_CLASS.install(managed, _BytesParam)


class _BytesParam(FSDPParam):
    """An FSDP2 parameter that is gathered as bytes, whatever the precision policy of its unit."""

    def init_dtype_attrs(self, *args: Any, **kwargs: Any) -> None:
        super().init_dtype_attrs(*args, **kwargs)
        self.param_dtype = None

    @property
    def all_gather_inputs(self) -> list[Tensor]:
        # Some packed bytes read as NaN, which a copy between floats need not preserve. And gloo cannot send FP8.
        return [part.view(torch.uint8) for part in super().all_gather_inputs]

    def init_all_gather_outputs(self, numels: list[int], dtypes: list[torch.dtype], *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        dtype = self.sharded_param.dtype
        super().init_all_gather_outputs([size // dtype.itemsize for size in numels], [dtype], *args, **kwargs)
