"""The job that kt-kernel is given, and the same job in one process of plain PyTorch."""

import torch

from checkpoints import VOCAB

STEPS, BATCH, LENGTH = 4, 4, 16
RANK, ALPHA = 8, 16
# A large epsilon, or Adam would turn the rounding noise of a near-zero gradient into a full step.
LEARNING_RATE, EPSILON, MAX_NORM = 1e-2, 1e-3, 0.25


def batches():
    return torch.randint(VOCAB, (STEPS, BATCH, LENGTH), generator=torch.Generator().manual_seed(0))


def train_plain(model, start):
    """`start` has all that trains, under PEFT's and kt-kernel's names. Returns losses, norms and its final values."""
    trained = {name: value.clone().requires_grad_() for name, value in start.items()}
    optimizer = torch.optim.Adam(trained.values(), LEARNING_RATE, eps=EPSILON)
    losses, norms = [], []
    for ids in batches():
        loss = torch.func.functional_call(
            model, _weights(model, trained), kwargs={"input_ids": ids, "labels": ids}
        ).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, {name: value.detach() for name, value in trained.items()}


def _weights(model, trained):
    weights = {}
    for name, base in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if module.endswith(".experts"):
            prefix = f"kt.layers.{name.split('.')[2]}.experts"
            parts = kind.removesuffix("_proj").split("_")  # gate and up, or down
            if f"{prefix}.base.down_proj" in trained:
                weights[name] = torch.cat([trained[f"{prefix}.base.{part}_proj"] for part in parts], dim=1)
            elif f"{prefix}.fused_lora.down_lora_a" not in trained:  # PEFT's own, for each expert
                template = f"base_model.model.{module}.{{}}.{{}}_proj.lora_{{{{}}}}.default.weight"
                each = [[_update(trained, template.format(e, part), "AB") for part in parts] for e in range(len(base))]
                weights[name] = base.detach() + torch.stack([torch.cat(updates) for updates in each])
            else:
                updates = [_update(trained, f"{prefix}.fused_lora.{part}_lora_{{}}", "ab") for part in parts]
                weights[name] = base.detach() + torch.cat(updates, dim=1)
        elif (factors := f"base_model.model.{module}.lora_{{}}.default.weight").format("A") in trained:
            weights[name] = base.detach() + _update(trained, factors, "AB")
        else:
            weights[name] = trained.get(name, base.detach())
    return weights


def _update(trained, template, letters):
    a, b = (trained[template.format(letter)] for letter in letters)
    return ALPHA / RANK * b @ a
