"""A script that ends while gloo's worker thread waits for the GIL, to free the tensor of the last collective."""

import atexit
import sys
import time
import weakref

import numpy as np
import torch
from accelerate import Accelerator

values = np.ones(1)
held = weakref.ref(values)
atexit.register(lambda: print("freed" if held() is None else "still held"))  # after those registered later
accelerator = Accelerator()
sys.setswitchinterval(60)  # on a busy machine, too, the worker gets no turn
torch.distributed.all_reduce(torch.from_numpy(values), async_op=True)
while values[0] == 1:
    pass
del values
until = time.monotonic() + 0.2
while time.monotonic() < until:
    pass
