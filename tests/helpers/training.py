"""The same few training steps in plain PyTorch and through Accelerate, and their comparison."""

from dataclasses import dataclass, field

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_canonicalize_names

from accelerate_kt import KTransformersPlugin
from helpers.models import VOCAB, build

BATCH, LENGTH, MAX_NORM = 12, 5, 0.5


@dataclass
class Record:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    grads: dict = field(default_factory=dict)  # of the first step, before clipping
    weights: dict = field(default_factory=dict)


def batch(step):
    return torch.randint(3, VOCAB, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step))


def make_optimizer(model, **options):
    # A large epsilon, or Adam would turn the rounding noise of a near-zero gradient into a full step.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-4, **options)


def make_accelerator(kt=True, fsdp=None, **options):
    if torch.distributed.is_initialized():
        fsdp = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"} | (fsdp or {})
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(**fsdp)
    return Accelerator(kt_config=KTransformersPlugin(enabled=kt), **{"cpu": True} | options)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def gradients(model):
    named = fsdp2_canonicalize_names(dict(model.named_parameters()))
    return {name: whole(p.grad) for name, p in named.items() if p.grad is not None}


def train_plain(model, steps=3, optimizer=None):
    optimizer, record = optimizer or make_optimizer(model), Record()
    model.train()
    for step in range(steps):
        loss = model(input_ids=batch(step), labels=batch(step))["loss"]
        loss.backward()
        record.grads = record.grads or gradients(model)
        record.losses.append(loss.item())
        record.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    record.weights = model.state_dict()
    return record


def train_prepared(accelerator, model, optimizer, steps=range(3)):
    record, accumulation = Record(), accelerator.gradient_accumulation_steps
    model.train()
    for step in steps:
        total = 0.0
        for ids in batch(step).chunk(accelerator.num_processes)[accelerator.process_index].chunk(accumulation):
            with accelerator.accumulate(model):
                ids = ids.to(accelerator.device)
                loss = model(input_ids=ids, labels=ids)["loss"]
                accelerator.backward(loss)
                total += accelerator.reduce(loss.detach(), "mean").item() / accumulation
                if accelerator.sync_gradients:
                    record.grads = record.grads or gradients(model)
                    record.norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item())
                optimizer.step()
                optimizer.zero_grad()
        record.losses.append(total)
    record.weights = {name: value.cpu().clone() for name, value in accelerator.get_state_dict(model).items()}
    return record


def prepared(model_options, optimizer_options=None, **accelerator_options):
    """Return an accelerator, model and optimizer. Each rank uses another seed, and must end up with rank 0's model."""
    accelerator = make_accelerator(**accelerator_options)
    model = build(**model_options, seed=accelerator.process_index)
    return accelerator, *accelerator.prepare(model, make_optimizer(model, **optimizer_options or {}))


def train(model_options, optimizer_options=None, **accelerator_options):
    return train_prepared(*prepared(model_options, optimizer_options, **accelerator_options))


def resumed(folder, model_options, optimizer_options=None, **accelerator_options):
    """Train one step, save, and train two more after loading into a model that was built from another seed."""
    accelerator, model, optimizer = prepared(model_options, optimizer_options, **accelerator_options)
    first = train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    model = build(**model_options, seed=7)
    model, optimizer = accelerator.prepare(model, make_optimizer(model, **optimizer_options or {}))
    accelerator.load_state(folder)
    rest = train_prepared(accelerator, model, optimizer, range(1, 3))
    return Record(first.losses + rest.losses, first.norms + rest.norms, first.grads, rest.weights)


def assert_matches(records, expected, tolerance=2e-5):
    """Compare each rank's record with plain PyTorch's. In a ModuleList only an expert's owner has its gradient."""
    close = {"rtol": tolerance * 10, "atol": tolerance, "check_dtype": False}
    for record in records:
        torch.testing.assert_close(record.losses, expected.losses, **close)
        torch.testing.assert_close(record.norms, expected.norms, **close)
    torch.testing.assert_close({n: g for r in records for n, g in r.grads.items()}, expected.grads, **close)
    torch.testing.assert_close(records[0].weights, dict(expected.weights), **close)


def assert_placed(model):
    for name, parameter in model.named_parameters():
        assert parameter.device.type == ("cpu" if ".experts." in name else "cuda"), name


def relative_error(actual, expected):
    """Return the relative L2 error between two mappings of tensors, each taken as one vector."""
    actual, expected = (torch.cat([d[name].flatten().float() for name in expected]) for d in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()
