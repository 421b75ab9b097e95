"""Joins gloo ranks that each have a real XLA device, since XLA's CPU runtime has no collectives between devices.

Each collective first runs on the rank's own device as XLA's real operation with one replica, so it is compiled once
per shape as on an accelerator. Only the bytes then travel over gloo.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch_xla
from accelerate import PartialState
from accelerate.utils import DistributedType
from torch_xla.core import xla_model
from torch_xla.debug import metrics

_GLOO = {name: getattr(dist, name) for name in ("all_gather", "all_reduce", "broadcast")}
_XLA = {name: getattr(xla_model, name) for name in ("all_gather", "all_reduce")}


def compilations():
    data = metrics.metric_data("CompileTime")
    return data[0] if data else 0


def join_job(distributed_type, device):
    """Set Accelerate's state from the gloo group, since with torch-xla it takes each rank for a job of its own."""
    state = PartialState(cpu=True)
    state.distributed_type, state.device = distributed_type, device
    state.num_processes, state.process_index = dist.get_world_size(), dist.get_rank()
    return state


@contextmanager
def linked(distributed_type):
    """Makes this rank one of a TPU job (`XLA`) or one whose `torch.distributed` takes device tensors, as Neuron's."""
    state = join_job(distributed_type, torch_xla.device())
    if distributed_type == DistributedType.XLA:
        owner, links = xla_model, {"all_gather": _xla_all_gather, "all_reduce": _xla_all_reduce}
    else:
        owner, links = dist, {"all_gather": _all_gather, "all_reduce": _all_reduce, "broadcast": _broadcast}
    with ExitStack() as stack:
        for name, link in links.items():
            stack.enter_context(patch.object(owner, name, link))
        yield state


def _run_to_host(result):
    torch_xla.sync()
    return result.cpu()


def _gathered(tensor):
    own = _run_to_host(_XLA["all_gather"](tensor, pin_layout=False))
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    _GLOO["all_gather"](parts, own)
    return parts


def _summed(tensor):
    own = _run_to_host(_XLA["all_reduce"]("sum", tensor))
    _GLOO["all_reduce"](own)
    return own


def _xla_all_gather(tensor):
    return torch.cat(_gathered(tensor)).to(tensor.device)


def _xla_all_reduce(reduction, tensor):
    assert reduction == xla_model.REDUCE_SUM
    return _summed(tensor).to(tensor.device)


def _all_gather(outputs, tensor):
    for output, part in zip(outputs, _gathered(tensor), strict=True):
        output.copy_(part)


def _all_reduce(tensor):
    tensor.copy_(_summed(tensor))


def _broadcast(tensor, src):
    if dist.get_rank() != src:  # Neuron's broadcast is this all-reduce
        tensor.zero_()
    _all_reduce(tensor)
