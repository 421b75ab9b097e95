"""Training with optimizers that need plain tensors, in one plain process and through Accelerate."""

import pkgutil

import torch

from helpers.checkpoints import FULL
from helpers.loading import for_mode, launched, load
from helpers.ranks import heard
from helpers.training import make_accelerator, relative_error, train_plain, train_prepared


def optimizer_for(model, name, **options):
    kind = pkgutil.resolve_name(name)
    options |= {"eps": 1e-4} if "Ad" in name and "Adafactor" not in name else {}
    options |= {"relative_step": False} if name == "transformers:Adafactor" else {}
    return kind([p for p in model.parameters() if p.requires_grad], lr=1e-2, **options)


def plain(checkpoint, name, mode="full", kind="qwen"):
    """Return the weights before and after three steps of stock code."""
    model = for_mode(load(checkpoint), kind, mode)
    start = {key: value.clone() for key, value in model.state_dict().items()}
    return start, train_plain(model, optimizer=optimizer_for(model, name)).weights


def job(checkpoint, name, mode="full", kind="qwen", fsdp=FULL, save=None, resume=None, **options):
    """Train three steps and save after the first, or resume from there. Returns weights and notices."""
    launched()
    accelerator, model = make_accelerator(fsdp=fsdp, **options), for_mode(load(checkpoint), kind, mode)
    with heard() as said:
        model, optimizer = accelerator.prepare(model, optimizer_for(model, name))
    if resume:
        accelerator.load_state(resume)
    else:
        train_prepared(accelerator, model, optimizer, range(1))
    if save:
        accelerator.save_state(save)
    return train_prepared(accelerator, model, optimizer, range(1, 3)).weights, said


def assert_same_updates(weights, start, expected, tolerance=5e-3):
    """Each tensor's, in norm, since a gradient's last bit can move one value of 8-bit state by a whole level."""
    for name in expected:
        ours, theirs = ({name: each[name] - start[name]} for each in (weights, expected))
        is_noise = name.endswith("k_proj.bias")  # attention ignores it, so Adafactor steps by rounding errors
        assert is_noise or not (theirs[name].any() or ours[name].any()) or relative_error(ours, theirs) < tolerance, (
            name
        )


def check_loop(ranks, checkpoint, folder, name, size, other_size, fsdp=FULL, **options):
    start, expected = plain(checkpoint, name, **options)
    weights, said = ranks(size).run(job, checkpoint, name, fsdp=fsdp, save=folder, **options)[0]
    assert_same_updates(weights, start, expected)
    assert any("are gathered, one at a time" in line for line in said) == (size > 1 and "Adagrad" not in name)
    resumed = ranks(size).run(job, checkpoint, name, fsdp=fsdp, resume=folder, **options)[0][0]
    torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    moved = ranks(other_size).run(job, checkpoint, name, fsdp=fsdp, resume=folder, **options)[0][0]
    assert_same_updates(moved, start, expected)


def check_trainer(ranks, checkpoint, folder, optim, size):
    from helpers.trainer import fit  # which needs TRL, as the rest of this file does not

    def run(size, name, resume=None):
        arguments = {"optim": optim, "state_dict_type": "FULL_STATE_DICT"}
        return ranks(size).run(fit, folder / name, {"checkpoint": checkpoint}, resume, **arguments)[0][1]

    start = load(checkpoint).state_dict()
    expected = ranks(1).run(fit, folder / "stock", {"checkpoint": checkpoint}, optim=optim, kt=False)[0][1]
    assert_same_updates(weights := run(size, "first"), start, expected)
    torch.testing.assert_close(run(size, "resumed", folder / "first" / "checkpoint-1"), weights, rtol=0, atol=0)
