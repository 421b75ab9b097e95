"""A job that saves after its first step, and one that resumes there."""

import os
import resource

import pytest
import torch

from helpers.models import build
from helpers.training import make_accelerator, make_optimizer, train_prepared

FULL, SHARDED = {"state_dict_type": "FULL_STATE_DICT"}, {"state_dict_type": "SHARDED_STATE_DICT"}


def start(options, fsdp=None, base=None, **accelerator_options):
    """`base` is a file of weights for the model to start from."""
    accelerator, model = make_accelerator(fsdp=fsdp, **accelerator_options), build(**options)
    if base is not None:
        model.load_state_dict(torch.load(base))
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def save_then_go_on(folder, options, fsdp=None, **arguments):
    job = start(options, fsdp, **arguments)
    train_prepared(*job, range(1))
    job[0].save_state(folder)
    return train_prepared(*job, range(1, 3))


def resume(folder, options, fsdp=None, **arguments):
    job = start(options, fsdp, **arguments)
    train_prepared(*job, range(7, 8))  # weights and state that the load must replace
    job[0].load_state(folder)
    return train_prepared(*job, range(1, 3))


def held(model, optimizer):
    """A copy of every weight and every piece of optimizer state that this rank holds."""
    states = [state[key] for _, state in sorted(optimizer.state_dict()["state"].items()) for key in sorted(state)]
    tensors = [*model.state_dict().values(), *states]
    return [(value.to_local() if hasattr(value, "to_local") else value).clone() for value in tensors]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fail_to_write(save, failing_rank, limits):
    """The kernel refuses a write beyond the limit, as it does on a full disk."""
    own = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in limits:
        if int(os.environ.get("RANK", "0")) == failing_rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, own[1]))
        try:
            with pytest.raises(Exception) as caught:
                save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, own)
        assert "was not saved, and earlier checkpoints are whole" in caught.value.__notes__[-1]
