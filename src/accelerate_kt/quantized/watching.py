"""Patches that must be in place before Accelerate sees a 4-bit model. Importing bitsandbytes would take seconds."""

import functools
import sys

from torch import nn

from accelerate_kt.integrations.quantized_models import patch_adapter_injection
from accelerate_kt.quantized.repacking import make_reversible

_MODULE = "bitsandbytes.nn.modules"


@functools.cache
def watch_for_4bit_layers() -> None:
    if _MODULE in sys.modules:
        make_reversible()
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


def _on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    if type(parameter).__module__ == _MODULE:
        make_reversible()
        patch_adapter_injection()
