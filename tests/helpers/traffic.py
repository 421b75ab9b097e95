"""Records what a rank hands to torch's collectives, and makes the payloads to measure it with."""

import random

from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """While active, keeps the tensor that this rank passes to each collective, as `describe` sees it."""

    def __init__(self, describe=lambda tensor: (tuple(tensor.shape), tensor.dtype, tensor.nbytes)):
        super().__init__()
        self.sent, self._describe = [], describe

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "c10d":
            (tensor,) = args[1] if "allgather" in str(operation) else args[0]
            self.sent.append(self._describe(tensor))
        return operation(*args, **(kwargs or {}))

    @property
    def shapes(self):
        return {(shape, dtype) for shape, dtype, _ in self.sent}

    @property
    def bytes(self):
        return sum(size for _, _, size in self.sent)


def payload_sizes(count, seed=0):
    """Log-uniform from 10 B to 1 MB."""
    generator = random.Random(seed)
    return [round(10 ** generator.uniform(1, 6)) for _ in range(count)]
