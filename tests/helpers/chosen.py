"""A plain model of five experts a layer, in which only some train because the others' updates are masked."""

import re

import torch

from helpers.training import make_optimizer, train_plain

EXPERTS, CHOSEN = 5, {0: [1, 3, 4], 1: [0]}


def masks(model, chosen):
    """Return which values of each expert parameter train, from the layouts of Transformers and PEFT alone."""
    result = {}
    for name, parameter in model.named_parameters():
        if found := re.search(r"layers\.(\d+)\..*\bexperts\.(\d*)", name):
            if found[2]:
                expert = torch.tensor(int(found[2]))
            elif "lora_B" in name:
                expert = torch.arange(parameter.shape[1]) % EXPERTS
            else:
                expert = torch.arange(len(parameter)) * EXPERTS // len(parameter)
                expert = expert.view(-1, *[1] * (parameter.ndim - 1))
            result[name] = torch.isin(expert, torch.tensor([*chosen.get(int(found[1]), [])])).expand(parameter.shape)
    return result


def train_masked(model, chosen, optimizer=None):
    optimizer, parameters = optimizer or make_optimizer(model), dict(model.named_parameters())
    start, trains = {name: p.detach().clone() for name, p in parameters.items()}, masks(model, chosen)
    for name in [name for name in trains if parameters[name].requires_grad]:
        parameters[name].register_hook(trains[name].mul)

    def undo_decay(*_):
        for name, mask in trains.items():
            parameters[name].data.copy_(parameters[name].where(mask, start[name]))

    optimizer.register_step_post_hook(undo_decay)
    return train_plain(model, optimizer=optimizer)
