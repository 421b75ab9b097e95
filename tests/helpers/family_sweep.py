"""Trains a family's tiny checkpoint with KT, and compares with plain PyTorch on the same device."""

import os
import re

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model

import accelerate_kt
from helpers.commands import ROOT
from helpers.families import FAMILIES, loss_of, tiny_model
from helpers.training import gradients, make_accelerator, make_optimizer, relative_error

NO_FP64 = {"inkling2", "inkling2_loop", "switch_transformers"}  # their own code needs fp32
NO_FSDP2 = {"vitpose_backbone"}  # upstream's FSDP2 preparation asks for token embeddings
WHOLE_SWEEP = bool(os.environ.get("ALL_FAMILIES"))


def documented(heading):
    page = (ROOT / "docs" / "tested.md").read_text("utf-8")
    return set(re.findall(r"`(\w+)`", page.split(f"## {heading}\n")[1].split("\n## ")[0])) & set(FAMILIES)


def cases(part):
    """Pairs of a family and a number of ranks: `part` on one rank, or every family on one and two."""
    families = sorted(documented("Supported families") if WHOLE_SWEEP else documented("Supported families") & part)
    return [(f, size) for f in families for size in ((1, 2) if WHOLE_SWEEP and f not in NO_FSDP2 else (1,))]


def _load(model_class, folder, family, mode, **options):
    # In fp64: some untrained families amplify fp32's rounding beyond any tolerance that would still find a fault.
    model = model_class.from_pretrained(folder, dtype=torch.float32 if family in NO_FP64 else torch.float64, **options)
    if mode == "lora":
        names = [name for name, _ in model.named_parameters() if re.search(r"\.\w*experts\.", name)]
        stacks = sorted({".".join(name.split(".")[-2:]) for name in names if re.search(r"\.experts\.\w+_proj$", name)})
        linears = None if stacks else r".*\.experts\.(\d+|\w+\.w[io])"
        config = LoraConfig(r=2, target_modules=linears or [], target_parameters=stacks, init_lora_weights=False)
        torch.manual_seed(0)
        model = get_peft_model(model, config)
    return model


def _train(model, optimizer, backward, device):
    """Train three steps. Every rank takes the whole batch, so the average over ranks is the plain gradient."""
    losses, first_grads = [], {}
    model.train().eval()  # without dropout. On a GPU, the change puts Hub kernels in.
    for step in range(3):
        loss = loss_of(model, step, device)
        backward(loss)
        first_grads = first_grads or gradients(model)
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, first_grads


def _train_with_kt(device, model_class, folder, family, mode):
    accelerator = make_accelerator() if device == "cpu" else Accelerator()
    model = _load(model_class, folder, family, mode)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    assert (accelerate_kt.describe(model).mode, accelerator.device.type) == (mode, device)
    results = _train(model, optimizer, accelerator.backward, device)
    return *results, {name: value.cpu().clone() for name, value in accelerator.get_state_dict(model).items()}


def assert_family_matches(pool, folder, family, mode, device):
    (built := tiny_model(family)).save_pretrained(folder)
    source = type(built), folder, family, mode
    model = _load(*source, experts_implementation="eager")
    start = {name: value.clone() for name, value in model.state_dict().items()}
    losses, grads = _train(model.to(device), make_optimizer(model), torch.Tensor.backward, device)

    results = pool.run(_train_with_kt, device, *source)
    torch.testing.assert_close(results[0][0], losses, rtol=1e-4, atol=0)
    actual = {name: grad for _, rank_grads, _ in results for name, grad in rank_grads.items()}
    unused = {name: torch.zeros_like(grad) for name, grad in actual.items() if len(results) > 1}  # zeros under FSDP2
    torch.testing.assert_close(actual, unused | grads, rtol=1e-3, atol=1e-5)
    # Untrained experts have small gradients, which an absolute tolerance would not see.
    experts = {name: grad for name, grad in grads.items() if "experts." in name}
    assert relative_error(actual, experts) < 1e-4
    ends = results[0][2], model.cpu().state_dict()
    moves, expected = ({name: end[name] - start[name] for name in grads} for end in ends)
    assert relative_error(moves, expected) < 1e-2
