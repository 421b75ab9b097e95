"""Run by Python at startup, when `simulated_cuda.environment` has put this folder on its path."""

import sys
from importlib.machinery import PathFinder

import _accelerate_kt_hook
import simulated_cuda


def _import_torch(execute, module):
    if not (count := simulated_cuda.device_count()):
        return execute(module)
    from simulated_cuda.library import library

    library().sim_devices(count)  # before torch, which looks for CUDA's hooks only once
    execute(module)
    library().sim_register()
    from simulated_cuda import nccl, operators, runtime

    runtime.install(count)
    operators.install()
    nccl.install()


def _import_kernels(execute, module):
    execute(module)
    from simulated_cuda import hub_kernels

    hub_kernels.install(module)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        wrapper = {"torch": _import_torch, "kernels": _import_kernels}.get(name)
        if wrapper is None or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: wrapper(execute, module)
        return spec


sys.meta_path.insert(0, _Finder())
_accelerate_kt_hook.register()
