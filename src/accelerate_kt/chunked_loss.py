"""`chunk_loss`: a causal language model's training loss, without ever holding the logits of all tokens."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from accelerate_kt.patches.instances import CHUNKED_FORWARD, CHUNKED_HEAD
from accelerate_kt.utils.overriding import overridden
from accelerate_kt.utils.record import record_of, update_record

CHUNK_TOKENS = 512
_IGNORED = -100
_REMEDY = "Train it without `chunk_loss`."
Model = TypeVar("Model", bound=nn.Module)


def chunk_loss(model: Model, tokens: int = CHUNK_TOKENS) -> Model:
    """Make a Transformers causal language model, or a PEFT model around one, compute its loss `tokens` at a time.

    In training mode, a call with `labels` then returns the same loss, and None as its `logits`. Other calls are
    unchanged. Call this before `prepare`. It returns the model.
    """
    if tokens < 1:
        raise ValueError(f"`tokens` is {tokens}, but a chunk needs at least 1.")
    inner: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    is_causal = getattr(getattr(inner, "loss_function", None), "__name__", None) == "ForCausalLMLoss"
    if not is_causal or inner.get_output_embeddings() is None:
        raise TypeError(f"{type(inner).__name__} lacks Transformers' causal language modeling loss. {_REMEDY}")
    if "chunk_tokens" not in record_of(inner):
        forward = functools.partial(_forward, inner, inner.forward)
        CHUNKED_FORWARD.install(inner, functools.update_wrapper(forward, inner.forward))  # Trainer reads the signature
    update_record(inner, chunk_tokens=tokens)
    return model


def _forward(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    labels = inspect.signature(forward).bind(*args, **kwargs).arguments.get("labels")
    if labels is None or not model.training:
        return forward(*args, **kwargs)
    head = model.get_output_embeddings()
    this = _ChunkedPass(model, head.forward, _targets(labels, **kwargs))
    # Not as decorators, which would load Dynamo with `import accelerate`.
    project, loss = torch.compiler.disable(this.head), torch.compiler.disable(this.loss)
    with CHUNKED_HEAD.during(head, project), overridden(model, loss_function=loss):
        outputs = forward(*args, **kwargs)
    if not this.has_given_loss:
        raise ValueError(f"{type(model).__name__} computes its loss in code of its own. {_REMEDY}")
    if isinstance(outputs, tuple):
        return tuple(None if each is this.given_logits else each for each in outputs)
    return type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})


def _targets(
    labels: Tensor, /, shift_labels: Tensor | None = None, ignore_index: int = _IGNORED, **_: object
) -> Tensor:
    """Return the token that each position must predict, or -100, in one row."""
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return shift_labels.masked_fill(shift_labels == ignore_index, _IGNORED).flatten()


class _ChunkedPass:
    """Stands in for the head and for the loss function during one forward pass.

    The head computes the loss, and returns the last token's logits only. The model then scales or caps those in its own
    code, and the loss function checks that we did the same to all the others.
    """

    def __init__(self, model: Any, project: Callable[[Tensor], Tensor], targets: Tensor) -> None:
        self._name, self._config = type(model).__name__, model.config.get_text_config()
        self._project, self._targets, self._tokens = project, targets, record_of(model)["chunk_tokens"]
        self._total: Tensor | None = None
        self.given_logits: Tensor | None = None
        self.has_given_loss = False

    def head(self, hidden_states: Tensor) -> Tensor:
        if self._total is not None or hidden_states.shape[:-1].numel() != len(self._targets):
            raise ValueError(f"{self._name} does not run its head once, on one token for each label. {_REMEDY}")
        targets = self._targets.to(hidden_states.device)
        counted = (targets != _IGNORED).nonzero().flatten()
        chunks = zip(
            hidden_states.flatten(0, -2)[counted].split(self._tokens), targets[counted].split(self._tokens), strict=True
        )
        # Reentrant checkpointing would give a trainable head no gradient if nothing before it trained.
        sums = [checkpoint(_summed_loss, self._project, self._config, *chunk, use_reentrant=False) for chunk in chunks]
        last = self._project(hidden_states[..., -1:, :])
        self._expected = _adjusted(last.detach().clone(), self._config)
        last, self._total = _Together.apply(last, torch.stack(sums).sum())
        return last

    def loss(self, logits: Tensor, labels: Tensor, *_: object, num_items_in_batch: Any = None, **kwargs: Any) -> Tensor:
        if self._total is None or not torch.equal(_targets(labels, **kwargs).to(self._targets), self._targets):
            raise ValueError(f"{self._name} changes its labels, or does not call its head. {_REMEDY}")
        rounding = 4 * torch.finfo(self._expected.dtype).eps
        if logits.shape != self._expected.shape or not torch.allclose(
            logits.float(), self._expected.float(), rtol=rounding, atol=1e-6, equal_nan=True
        ):
            raise ValueError(f"{self._name} changes its logits after the head in an unknown way. {_REMEDY}")
        self.given_logits, self.has_given_loss = logits, True
        count = (self._targets != _IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
        # The sum is 0. It takes the backward pass through the head's output, where FSDP2 gathers the weight again.
        return self._total / torch.as_tensor(count, device=logits.device) + logits[..., :0].sum()


def _summed_loss(project: Callable[[Tensor], Tensor], config: object, rows: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(_adjusted(project(rows), config).float(), targets, reduction="sum")


def _adjusted(logits: Tensor, config: object) -> Tensor:
    """Do to the head's output what Cohere, Granite and Gemma models do."""
    if (scale := getattr(config, "logit_scale", None)) is not None:
        logits = logits * scale
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
        logits = (logits / cap).tanh() * cap
    return logits


class _Together(torch.autograd.Function):
    """Returns the logits and the loss, and holds back the loss's backward pass until the logits' hooks have run."""

    @staticmethod
    def forward(ctx: object, logits: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        return logits.clone(), loss.clone()

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
