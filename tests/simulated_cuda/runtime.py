"""Fills in the parts of `torch.cuda` that a CPU build of torch leaves out."""

import ctypes
import sys
import types

import torch

from simulated_cuda import NAME
from simulated_cuda.counters import counters, set_counter
from simulated_cuda.library import library


def install(count):
    _torch_cuda(count)
    _storages()
    # Without its compiled CUDA kernels, bitsandbytes falls back on those written in torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")


def _torch_cuda(count):
    C, cuda = torch._C, torch.cuda

    def total():
        return counters().cap or 24 << 30

    def index(device):
        return cuda._get_device_index(device, optional=True)

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **ids):
            return (
                super().__new__(cls, **ids) if ids else super().__new__(cls, f"cuda:{index(device)}", priority=priority)
            )

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
            return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def stats(device=None):
        now = counters()
        kinds = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
        return {kind: {"all": {"current": now.allocated, "peak": now.peak}} for kind in kinds}

    def current_stream(device):
        stream = C._accelerator_getStream(device)
        return stream.stream_id, stream.device_index, stream.device_type

    def nothing(*args, **kwargs):
        pass

    def reset_peak(device=None):
        set_counter("peak", counters().allocated)

    def exchange(device):
        return -1 if device < 0 else C._accelerator_exchangeDevice(device)

    cuda._initialized = True
    cuda._queued_calls.clear()
    vars(C).update(
        _cuda_getDevice=C._accelerator_getDeviceIndex,
        _cuda_setDevice=C._accelerator_setDeviceIndex,
        _cuda_getCurrentStream=current_stream,
        _cuda_getDefaultStream=lambda device: (0, device, 1),
        _cuda_setStream=lambda **ids: C._accelerator_setStream(torch.Stream(**ids)),
        _cuda_synchronize=lambda: C._accelerator_synchronizeDevice(cuda.current_device()),
        _cuda_emptyCache=nothing,
        _cuda_memoryStats=stats,
        _cuda_resetPeakMemoryStats=reset_peak,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_emptyCache=nothing,
        _accelerator_getDeviceStats=stats,
        _accelerator_resetPeakStats=reset_peak,
        _accelerator_getMemoryInfo=lambda device: cuda.mem_get_info(),
    )
    properties = {"name": NAME, "major": 9, "minor": 0, "multi_processor_count": 132, "is_integrated": False}
    properties |= {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # Transformers chooses MoE kernels by them
    vars(cuda).update(
        Stream=Stream,
        Event=Event,
        cudart=lambda: types.SimpleNamespace(
            cudaHostRegister=lambda data, size, flags: library().sim_lock(ctypes.c_void_p(data), ctypes.c_size_t(size)),
            cudaHostUnregister=lambda data: library().sim_unlock(ctypes.c_void_p(data)),
        ),
        is_available=lambda: True,
        device_count=lambda: count,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda device=None: types.SimpleNamespace(total_memory=total(), **properties),
        mem_get_info=lambda device=None: (total() - counters().allocated, total()),
        default_generators=tuple(torch.ops.simulated_cuda.default_generator(i) for i in range(count)),
        _exchange_device=exchange,
        _maybe_exchange_device=exchange,
    )
    cuda.random.device_count = cuda.device_count  # imported by name; else `*_rng_state_all` silently do nothing


def _storages():
    """torch's bindings for these two are behind `#ifdef USE_CUDA`."""
    base = torch._C.StorageBase

    def new(cls, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    def resize(self, size):
        if self.device.type != "cuda":
            return base.resize_(self, size)
        with torch._C._DisableTorchDispatch():
            torch.ops.simulated_cuda.resize_storage(self, size)
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize
