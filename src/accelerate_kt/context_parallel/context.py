"""What `Accelerator.maybe_context_parallel` does."""

import functools
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from accelerate_kt.context_parallel import models
from accelerate_kt.context_parallel.arguments import complete_arguments, complete_loss
from accelerate_kt.context_parallel.attention import attention_replaced
from accelerate_kt.context_parallel.losses import whole_sequence_losses
from accelerate_kt.context_parallel.split import Buffer, Split, activated, raise_first
from accelerate_kt.context_parallel.tokenwise_check import require_tokenwise
from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.patching.checks import marker

_tried: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def uses_ring(device: torch.device) -> bool:
    """torch's ring attention has no CPU kernel."""
    return device.type != "cpu"


@contextmanager
def split_tensors(
    accelerator: Any, tensors: Sequence[Tensor] | None, dims: Sequence[int] | None, kept: Collection[Tensor] | None
) -> Iterator[None]:
    tensors, dims, kept = tensors or [], dims or [], kept or ()
    if not tensors or len(tensors) != len(dims):
        raise ValueError("A context parallel block needs `buffers`, and an entry in `buffer_seq_dims` for each.")
    for tensor, dim in zip(tensors, dims, strict=True):
        if not isinstance(tensor, Tensor) or tensor.requires_grad or not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(
                "Each context parallel buffer must be a tensor that needs no gradient, and has the dimension that "
                "`buffer_seq_dims` names."
            )
    if not {id(tensor) for tensor in kept} <= {id(tensor) for tensor in tensors}:
        raise ValueError("The `no_restore_buffers` of a context parallel block must be among its `buffers`.")
    buffers = [Buffer(tensor, tensor.data, dim % tensor.ndim) for tensor, dim in zip(tensors, dims, strict=True)]
    with split_buffers(accelerator, buffers, kept):
        yield


@contextmanager
def split_buffers(
    accelerator: Any, buffers: list[Buffer], kept: Collection[Tensor], may_fill: bool = False
) -> Iterator[Split]:
    """`kept` stay split afterwards. `may_fill` says that the buffers' fill values are harmless, at the end of a row."""
    if Split.active is not None:
        raise ValueError("A context parallel block cannot be inside another.")
    mesh, device = accelerator.torch_device_mesh["cp"], accelerator.device
    length, size = buffers[0].whole.shape[buffers[0].dim], mesh.size()
    filled = length + -length % (2 * size) if may_fill else length
    _require_same_batch(mesh, buffers, _length_fault(buffers, length, filled, size, uses_ring(device)))
    for model in accelerator._models:
        _attach(model)

    with ExitStack() as stack:
        places, ring = torch.arange(filled, device=device), None
        if uses_ring(device):
            if marker(accelerator, "_cp_context") is None:  # the model came through `prepare_model`
                accelerator._prepare_cp()
            # torch cuts the list of places, and so says which tokens its ring expects here.
            places = places[None].clone()
            context = accelerator._cp_context(buffers=[places], buffer_seq_dims=[1], no_restore_buffers={places})
            stack.enter_context(context)
            places, ring = places[0], F.scaled_dot_product_attention
        else:  # an early and a late piece, as on the ring, so that what is tested here holds there
            pieces, rank = places.tensor_split(2 * size), mesh.get_local_rank()
            places = torch.cat([pieces[rank], pieces[-1 - rank]])
        split = Split(buffers, places, length, size, mesh.get_group(), ring)
        with activated(split), attention_replaced(), whole_sequence_losses(accelerator._models):
            yield split
    split.cache.clear()
    for buffer in buffers:
        if any(buffer.tensor is tensor for tensor in kept):
            buffer.tensor.data = buffer.whole.index_select(buffer.dim, places[places < length].to(buffer.whole.device))


def _length_fault(buffers: list[Buffer], length: int, filled: int, size: int, is_ring: bool) -> str | None:
    if len(lengths := {buffer.whole.shape[buffer.dim] for buffer in buffers}) > 1:
        return f"The context parallel buffers have lengths {sorted(lengths)}. Check `buffer_seq_dims`."
    if filled < 2 * size or (is_ring and filled % size):
        return (
            f"{size} context parallel ranks cannot share {length} tokens. Pad on the right to a multiple of "
            f"{2 * size}, as with a collator's `pad_to_multiple_of`."
        )
    return None


def _require_same_batch(mesh: Any, buffers: list[Buffer], fault: str | None) -> None:
    leader = dist.get_global_rank(mesh.get_group(), 0)
    replies = Ranks().all_gather((fault, leader, [_fingerprint(buffer.whole) for buffer in buffers]))
    raise_first(reply[0] for reply in replies)
    for rank, (_, leader, fingerprints) in enumerate(replies):
        if fingerprints != replies[leader][2]:
            raise ValueError(
                f"Ranks {leader} and {rank} share one context parallel sequence, but have different batches. Pass the "
                "data loader to `prepare`, and seed a dataset or collator that is random alike on all ranks."
            )


def _fingerprint(tensor: Tensor) -> tuple[tuple[int, ...], int]:
    values = tensor.flatten()
    if tensor.is_floating_point() or tensor.is_complex():
        values = values.contiguous().view(torch.int16)
    weights = torch.arange(len(values), device=values.device) % 8191 + 1
    return tuple(tensor.shape), int((values.long() * weights).sum())


def _attach(model: nn.Module) -> None:
    """Late, so that these hooks are outside FSDP2's and torch.compile's. They do nothing outside the context."""
    if _enter in model._forward_pre_hooks.values():
        return
    models.require_splittable(model)
    adapted = [part for part in model.modules() if models.is_adapted(part) and models.is_from_transformers(part)]
    for part in (*adapted, *models.transformers_models(model)):
        part.register_forward_pre_hook(complete_arguments, with_kwargs=True)
        part.register_forward_hook(complete_loss)
    model.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
    model.register_forward_hook(_leave)


@torch.compiler.disable
def _enter(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    split = Split.active
    if split is None:
        return None
    is_custom = not models.is_from_transformers(model)
    if model not in _tried:
        _tried.add(model)  # first, because the trial calls the model
        try:
            if not (is_custom and getattr(model, "supports_context_parallel", False)):
                require_tokenwise(split, model, args, kwargs)
        except BaseException:
            _tried.discard(model)
            raise
        split.is_first = True
    split.forwards += 1
    if is_custom and "position_ids" in models.parameters_of(model).keys() - models.by_name(model, args, kwargs).keys():
        return args, kwargs | {"position_ids": split.places.to(split.buffers[0].whole.device)[None]}
    return None


@torch.compiler.disable
def _leave(model: nn.Module, args: Any, output: Any) -> None:
    if (split := Split.active) is not None:
        split.forwards -= 1
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(functools.partial(_require_active, weakref.ref(split)))


def _require_active(split: "weakref.ref[Split]", grad: Tensor) -> None:
    """Later, the buffers are whole again, recomputed layers attend locally, and torch's ring is switched off."""
    if Split.active is None or Split.active is not split():
        raise ValueError("The backward pass must run inside the same context parallel block as its forward pass.")
