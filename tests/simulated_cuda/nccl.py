"""NCCL over gloo. The backend is registered for CUDA alone, so torch itself refuses CPU tensors, as with NCCL."""

import datetime

import torch
import torch.distributed as dist
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.utils._pytree import tree_map_only

_LIBRARY = torch.library.Library("c10d", "IMPL")
_backends = []


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = type("Options", (), {})

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        _backends.append(self)  # or C++ hands back a plain ProcessGroupGloo

    def _wait_for_pending_works(self):
        pass


def install():
    c10d = dist.distributed_c10d
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    torch.cuda.nccl.version = lambda: (2, 29, 0)
    # Above the CUDA kernel, not in its place: `call_boxed` keeps the GIL, and deadlocks with gloo's workers.
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            short = name.removeprefix("c10d::")
            _LIBRARY.impl(short, _through_host(short), "BackendSelect", with_keyset=True)


def _require_what_nccl_does(tensor):
    if not tensor.is_cuda:
        raise ValueError("Tensors must be CUDA and dense")
    if not is_non_overlapping_and_dense_or_false(tensor):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _through_host(name):
    operator = getattr(torch.ops.c10d, name).default

    def run(keys, *args):
        keys, originals = keys.remove(torch.DispatchKey.BackendSelect), {}
        if not keys.has(torch.DispatchKey.CUDA):
            return operator.redispatch(keys, *args)
        group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
        is_nccl = isinstance(group._get_backend(torch.device("cuda")), ProcessGroupNCCL)

        def lower(tensor):
            if is_nccl:
                _require_what_nccl_does(tensor)
            with torch.no_grad():
                host = torch.ops.simulated_cuda.on_host(tensor)
            if is_nccl and name in ("_allgather_base_", "_reduce_scatter_base_"):
                host = host.view(-1)  # NCCL counts elements, where gloo compares shapes
            originals[id(host)] = host, tensor
            return host

        result = operator.redispatch(keys, *tree_map_only(torch.Tensor, lower, args))
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None and not name.startswith(("send", "recv")):
            dist.Work.unbox(work).wait()
        return tree_map_only(torch.Tensor, lambda host: originals[id(host)][1], result)

    return run
