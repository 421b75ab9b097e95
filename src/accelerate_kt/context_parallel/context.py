"""The block of `Accelerator.maybe_context_parallel`, inside which each rank runs its part of every sequence."""

import functools
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.distributed.device_mesh import DeviceMesh

_checked_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def uses_ring(device: torch.device) -> bool:
    """Whether to use torch's ring attention, which has no CPU kernel."""
    return device.type != "cpu"


@contextmanager
def split_tensors(
    accelerator: "Accelerator",
    tensors: Sequence[Tensor] | None,
    dims: Sequence[int] | None,
    kept: Collection[Tensor] | None,
) -> Iterator[None]:
    """Check the arguments of `maybe_context_parallel`, and enter `split_buffers` with them."""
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
    accelerator: "Accelerator", buffers: list[Buffer], kept: Collection[Tensor], may_pad: bool = False
) -> Iterator[Split]:
    """Give each buffer this rank's tokens inside the block, and make attention and losses span the ranks.

    The tensors in `kept` stay split afterward. With `may_pad`, a length that does not divide evenly is padded with
    each buffer's `fill`. Every rank must enter the block.
    """
    if Split.active is not None:
        raise ValueError("A context parallel block cannot be inside another.")
    mesh, device = accelerator.torch_device_mesh["cp"], accelerator.device
    length, size = buffers[0].whole.shape[buffers[0].dim], mesh.size()
    padded_length = length + -length % (2 * size) if may_pad else length
    _require_same_batch(mesh, buffers, _length_error(buffers, length, padded_length, size, uses_ring(device)))
    for model in accelerator._models:
        _register_hooks(model)

    with ExitStack() as stack:
        token_indices, ring = torch.arange(padded_length, device=device), None
        if uses_ring(device):
            if marker(accelerator, "_cp_context") is None:  # the model came through `prepare_model`
                accelerator._prepare_cp()
            # torch shards the token indices, and so says which tokens its ring expects here.
            token_indices = token_indices[None].clone()
            context = accelerator._cp_context(
                buffers=[token_indices], buffer_seq_dims=[1], no_restore_buffers={token_indices}
            )
            stack.enter_context(context)
            token_indices, ring = token_indices[0], F.scaled_dot_product_attention
        else:  # an early and a late piece, as on the ring, so that what is tested here holds there
            pieces, rank = token_indices.tensor_split(2 * size), mesh.get_local_rank()
            token_indices = torch.cat([pieces[rank], pieces[-1 - rank]])
        split = Split(buffers, token_indices, length, size, mesh.get_group(), ring)
        with activated(split), attention_replaced(), whole_sequence_losses(accelerator._models):
            yield split
    split.biases.clear()
    for buffer in buffers:
        if any(buffer.tensor is tensor for tensor in kept):
            buffer.tensor.data = buffer.whole.index_select(
                buffer.dim, token_indices[token_indices < length].to(buffer.whole.device)
            )


def _length_error(buffers: list[Buffer], length: int, padded_length: int, size: int, is_ring: bool) -> str | None:
    if len(lengths := {buffer.whole.shape[buffer.dim] for buffer in buffers}) > 1:
        return f"The context parallel buffers have lengths {sorted(lengths)}. Check `buffer_seq_dims`."
    if padded_length < 2 * size or (is_ring and padded_length % size):
        return (
            f"{size} context parallel ranks cannot share {length} tokens. Pad on the right to a multiple of "
            f"{2 * size}, as with a collator's `pad_to_multiple_of`."
        )
    return None


def _require_same_batch(mesh: "DeviceMesh", buffers: list[Buffer], error: str | None) -> None:
    """Raise on every rank if any has an error, or if the ranks of one sequence hold different batches."""
    leader = dist.get_global_rank(mesh.get_group(), 0)
    replies = Ranks().all_gather((error, leader, [_fingerprint(buffer.whole) for buffer in buffers]))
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


def _register_hooks(model: nn.Module) -> None:
    """Add the model's hooks, once. They come late, to be outside FSDP2's and torch.compile's."""
    if _before_forward in model._forward_pre_hooks.values():
        return
    models.require_splittable(model)
    adapted = [part for part in model.modules() if models.is_peft_model(part) and models.is_from_transformers(part)]
    for part in (*adapted, *models.transformers_models(model)):
        part.register_forward_pre_hook(complete_arguments, with_kwargs=True)
        part.register_forward_hook(complete_loss)
    model.register_forward_pre_hook(_before_forward, with_kwargs=True, prepend=True)
    model.register_forward_hook(_after_forward)


@torch.compiler.disable
def _before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> models.Call | None:
    """Check the model on its first call in a block, and give a custom one its `position_ids`."""
    split = Split.active
    if split is None:
        return None
    is_custom = not models.is_from_transformers(model)
    if model not in _checked_models:
        _checked_models.add(model)  # first, because the trial calls the model
        try:
            if not (is_custom and getattr(model, "supports_context_parallel", False)):
                require_tokenwise(split, model, args, kwargs)
        except BaseException:
            _checked_models.discard(model)
            raise
        split.is_first_call = True
    split.running_forwards += 1
    if (
        is_custom
        and "position_ids" in models.parameters_of(model).keys() - models.arguments_by_name(model, args, kwargs).keys()
    ):
        return args, kwargs | {"position_ids": split.token_indices.to(split.buffers[0].whole.device)[None]}
    return None


@torch.compiler.disable
def _after_forward(model: nn.Module, args: object, output: object) -> None:
    if (split := Split.active) is not None:
        split.running_forwards -= 1
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(functools.partial(_require_active, weakref.ref(split)))


def _require_active(split: "weakref.ref[Split]", grad: Tensor) -> None:
    """Refuse a backward pass outside the block, where recomputed layers would attend to local tokens only."""
    if Split.active is None or Split.active is not split():
        raise ValueError("The backward pass must run inside the same context parallel block as its forward pass.")
