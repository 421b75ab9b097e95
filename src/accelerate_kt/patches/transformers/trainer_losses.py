"""Makes every term of a model's loss count once under `Trainer`, however the batch is split."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import Trainer

from accelerate_kt.patches.transformers.trainer import uses_kt
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.overriding import overridden


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in="transformers.trainer", feature=Feature.TRAINER)


@around(
    Trainer,
    "compute_loss",
    why="Trainer takes a model's loss to be divided by the whole step's number of labels. A router's balancing loss "
    "and a classification loss are not, so they grow with the number of ranks and with accumulation.",
    until="Transformers divides those too.",
)
def compute_loss(
    original: Original,
    self: Trainer,
    model: nn.Module,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor | tuple[Tensor, object]:
    """Take the mean loss of this micro-batch, and weight all its terms by the micro-batch's share of the labels."""
    uses_model_loss = self.model_accepts_loss_kwargs and self.label_smoother is None and self.compute_loss_func is None
    num_items: Any = None
    if uses_kt(self) and uses_model_loss and num_items_in_batch is not None:
        with overridden(self.args, average_tokens_across_devices=False):
            num_items = self._get_num_items_in_batch([inputs], self.args.device)
    if num_items is None:
        return original(self, model, inputs, return_outputs, num_items_in_batch)
    if getattr(self.accelerator.parallelism_config, "cp_enabled", False):
        # These ranks share one balancing loss, so they need one weight. Trainer has divided each count by their number.
        # Where it adds up the ranks' losses, that loss has been divided by it too.
        mesh = self.accelerator.torch_device_mesh["cp"]
        dist.all_reduce(num_items, group=mesh.get_group())
        num_items = num_items * mesh.size() if self.args.average_tokens_across_devices else num_items
    num_items = num_items.clamp(min=1)
    loss, outputs = original(self, model, inputs, True, num_items)
    loss = loss * (num_items / num_items_in_batch)
    return (loss, outputs) if return_outputs else loss
