"""Patches for Transformers' `Trainer`, applied when a context parallel `Accelerator` is made beside it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor, nn
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size

from accelerate_kt.context_parallel.context import split_buffers
from accelerate_kt.context_parallel.models import core_of, is_from_transformers, parameters_of
from accelerate_kt.context_parallel.split import IGNORED_LABEL, Buffer, Split, shifted
from accelerate_kt.patches.instances import CONTEXT_PARALLEL_GATHER, CONTEXT_PARALLEL_LABEL_SMOOTHER
from accelerate_kt.patching.patch import Original, apply_module, around
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.utils.record import record_of, update_record

Inputs = dict[str, Any]


@functools.cache
def apply_patches() -> None:
    apply_module(__name__, aliases_in="transformers.trainer", feature=Feature.CONTEXT_PARALLEL)


def _is_context_parallel(trainer: Trainer) -> bool:
    return getattr(trainer.accelerator.parallelism_config, "cp_enabled", False)


@around(
    Trainer,
    "_prepare_context_parallel_inputs",
    why="Trainer splits only four inputs, needs a length that divides evenly, and smooths labels within each part.",
    until="Trainer does none of these.",
)
def prepare_inputs(
    original: Original, self: Trainer, model: nn.Module, inputs: Inputs
) -> tuple[Callable[[], object], Inputs]:
    if not _is_context_parallel(self):
        return original(self, model, inputs)
    if self.compute_loss_func is not None:
        raise NotImplementedError(
            "`compute_loss_func` would get one context parallel rank's labels, which cannot be shifted any more. "
            'Override `compute_loss` instead, and use `inputs["shift_labels"]`.'
        )
    inputs.update(self._prepare_inputs(inputs))
    tokens = inputs.get("input_ids", inputs.get("inputs_embeds"))
    if tokens is None:
        raise NotImplementedError("A context parallel Trainer needs `input_ids` or `inputs_embeds` in each batch.")
    rows, length = tokens.shape[:2]
    if getattr(inputs.get("labels"), "shape", None) == (rows, length) and _takes(model, "shift_labels"):
        inputs.setdefault("shift_labels", shifted(inputs["labels"]))
    if not is_from_transformers(model) and _takes(model, "position_ids"):
        inputs.setdefault("position_ids", torch.arange(length, device=tokens.device).repeat(rows, 1))

    buffers = []
    for name, value in list(inputs.items()):
        if isinstance(value, Tensor) and value.ndim > 1 and not (name == "attention_mask" and value.ndim > 2):
            dim = value.ndim - 1 if name == "position_ids" else 1
            if value.shape[dim] == length:
                inputs[name] = value.detach()  # the collator may have used one tensor under two names
                buffers.append(Buffer(inputs[name], value, dim, IGNORED_LABEL if "label" in name else 0))
    buffers.sort(key=lambda buffer: buffer.whole is not tokens)
    return functools.partial(_split_inputs, self, buffers, inputs), inputs


def _takes(model: nn.Module, name: str) -> bool:
    parameters = parameters_of(model)
    return name in parameters or any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())


@contextmanager
def _split_inputs(trainer: Trainer, buffers: list[Buffer], inputs: Inputs) -> Iterator[None]:
    """Enter the context parallel block for one of Trainer's steps."""
    # After a training step Trainer adds up the ranks' tokens, and after a prediction it hands the inputs to metrics.
    kept = [buffer.tensor for buffer in buffers] if torch.is_grad_enabled() else []
    with ExitStack() as stack:
        split = stack.enter_context(split_buffers(trainer.accelerator, buffers, kept, may_pad=True))
        split.sums_losses = trainer.args.average_tokens_across_devices
        if trainer.label_smoother is not None:
            targets = inputs.get("shift_labels" if _predicts_next_token(trainer.model) else "labels")
            smoother = functools.partial(_smooth_labels, trainer.label_smoother, split, targets)
            stack.enter_context(CONTEXT_PARALLEL_LABEL_SMOOTHER.during(trainer, smoother))
        if (splits := record_of(trainer).get("prediction_splits")) is not None:
            splits.append(split)
        yield


def _predicts_next_token(model: object) -> bool:
    """Whether the model is a causal language model. Trainer goes by the class's name, which FSDP2 changes."""
    return any(base.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for base in type(core_of(model)).__mro__)


def _smooth_labels(
    smoother: Callable[..., Tensor], split: Split, labels: Any, output: object, *_: object, **options: Any
) -> Tensor:
    count = options.get("num_items_in_batch")
    count = split.all_reduce((labels != IGNORED_LABEL).sum()) / split.num_ranks if count is None else count
    return smoother(output, labels, num_items_in_batch=count)


@around(
    Trainer,
    "prediction_step",
    why="Each rank returns the loss and logits of its own tokens, as if they were the whole sequence's.",
    until="Trainer joins them.",
)
def prediction_step(
    original: Original, self: Trainer, model: nn.Module, inputs: Inputs, *args: Any, **kwargs: Any
) -> tuple[object, object, object]:
    if not _is_context_parallel(self):
        return original(self, model, inputs, *args, **kwargs)
    splits: list[Split] = []
    update_record(self, predicted_samples=find_batch_size(inputs), prediction_splits=splits)
    try:
        loss, logits, labels = original(self, model, inputs, *args, **kwargs)
    finally:
        update_record(self, prediction_splits=None)
    if not splits:  # without labels, every rank runs the whole sequence
        return loss, logits, labels
    split = splits[0]

    def whole(tensor: Tensor) -> Tensor:
        if (
            tensor.ndim == 2 and len(tensor) == len(split.buffers[0].whole) * split.local_length
        ):  # such as router logits
            return split.all_gather(tensor.unflatten(0, (-1, split.local_length)), 1).flatten(0, 1)
        return split.all_gather(tensor, 1) if tensor.ndim > 1 and tensor.shape[1] == split.local_length else tensor

    return split.all_reduce(loss) / split.num_ranks, recursively_apply(whole, logits), labels


@around(
    Trainer,
    "evaluation_loop",
    why="Each sample is gathered once for each of its ranks, and the last batch is then cut in the wrong place.",
    until="`gather_for_metrics` knows which ranks share a batch.",
)
def evaluation_loop(original: Original, self: Trainer, *args: Any, **kwargs: Any) -> object:
    if not _is_context_parallel(self):
        return original(self, *args, **kwargs)
    with CONTEXT_PARALLEL_GATHER.during(self, functools.partial(_gather_samples, self)):
        return original(self, *args, **kwargs)


def _gather_samples(trainer: Trainer, data: object) -> object:
    """Gather each sample from just one of the ranks that share it, and drop the last batch's duplicates."""
    accelerator = trainer.accelerator
    copies, loader = accelerator.parallelism_config.non_data_parallel_size, accelerator.gradient_state
    end = loader.remainder if loader.end_of_dataloader and loader.remainder > 0 else None
    if trainer.args.eval_use_gather_object:
        return gather_object(data if accelerator.process_index % copies == 0 else [])[:end]

    def once(tensor: Tensor) -> Tensor:
        by_rank = tensor.unflatten(0, (accelerator.num_processes, -1))[::copies]
        samples = record_of(trainer).get("predicted_samples") if tensor.ndim == 2 else None
        rows = max(by_rank.shape[1] // samples, 1) if samples else 1  # router logits have one for each token
        return by_rank.flatten(0, 1)[: end and end * rows]

    return recursively_apply(once, accelerator.gather(data))
