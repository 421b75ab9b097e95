"""Fakes the kernels that Transformers downloads from the Hub. Like those, they run on CUDA alone."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

calls = collections.Counter()  # by the Hub's name for the layer


def _rms_norm(self, hidden_states):
    normed = F.rms_norm(hidden_states.float(), hidden_states.shape[-1:], eps=self.variance_epsilon)
    return self.weight * normed.to(hidden_states.dtype)


def _tanh_gelu(self, x):
    return F.gelu(x, approximate="tanh")


_FUNCTIONS = {
    "Silu": lambda self, x: F.silu(x),
    "Gelu": lambda self, x: F.gelu(x),
    "QuickGELU": lambda self, x: x * torch.sigmoid(1.702 * x),
    "GeluTanh": _tanh_gelu,
    "NewGELU": _tanh_gelu,
    "FastGELU": _tanh_gelu,
    "LigerRMSNorm": _rms_norm,
}


def require_cuda(name, *tensors):
    calls[name] += 1
    if not all(tensor.is_cuda for tensor in tensors):
        raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CPU' backend.")


def _load(repository):
    name = repository.layer_name
    if name not in _FUNCTIONS:
        raise FileNotFoundError(name)  # the layer keeps its own forward, as where the Hub has no build

    def forward(self, input):
        require_cuda(name, input)
        return _FUNCTIONS[name](self, input)

    return type(name, (nn.Module,), {"forward": forward, "can_torch_compile": True})


def install(kernels):
    kernels.LayerRepository.load = _load
