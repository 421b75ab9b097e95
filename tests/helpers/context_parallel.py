"""Batches, models and a short training loop for context parallelism."""

import warnings
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import KTransformersPlugin
from torch import nn

from helpers.models import VOCAB, WIDTH, build
from helpers.training import MAX_NORM, Record, gradients, make_optimizer

ROWS = 4


def make_batch(step, style="plain", length=16):
    """Every row has as many labels as the next, so that data-parallel ranks weigh alike. Its parts do not."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(3, VOCAB, (ROWS, length), generator=generator)
    places = torch.arange(length).repeat(ROWS, 1)
    cut = torch.randint(1, max(length // 2, 2), (ROWS, 1), generator=generator)
    batch = {"input_ids": ids, "labels": ids.masked_fill(places < length // 2, -100)}
    if style == "left":
        batch["attention_mask"] = (places >= cut).long()
    elif style == "right":
        batch["attention_mask"] = (places < length - cut).long()
        batch["labels"] = ids.masked_fill(places >= length // 2, -100)
    elif style == "packed":
        batch["position_ids"] = torch.where(places < 2 * cut, places, places - 2 * cut)
    elif style == "blocks":
        document = places < 2 * cut
        batch["attention_mask"] = (document[:, None, :, None] == document[:, None, None]).tril()
    elif style == "shifted":
        batch["labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=7)
    if style in ("left", "right"):
        ids.masked_fill_(batch["attention_mask"] == 0, 0)
    return batch


class Attention(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.mixer, self.project = mixer, nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        if mixer == "convolution":
            self.extra = nn.Conv1d(WIDTH, WIDTH, 3, padding=2)
            nn.init.zeros_(self.extra.weight)

    def forward(self, x):
        query, key, value = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.project(x).chunk(3, -1))
        visible = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        if self.mixer == "softmax":
            mixed = (query @ key.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ value
        elif self.mixer == "window":
            mixed = F.scaled_dot_product_attention(query, key, value, visible.triu(-12))
        elif self.mixer == "imported":
            mixed = torch._C._nn.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.mixer != "bidirectional")
        x = x + mixed.transpose(1, 2).flatten(2)
        if self.mixer == "convolution":
            return x + self.extra(x.mT).mT[:, :-2]
        extra = {"recurrence": x.cumsum(1), "pooling": x.mean(1, keepdim=True)}
        return x + 0.1 * extra.get(self.mixer, 0)


class Custom(nn.Module):
    """Not from Transformers. Its labels are already shifted. `mixer` names one way to go wrong, or none."""

    def __init__(self, mixer=None):
        super().__init__()
        self.mixer, self.embed, self.place = mixer, nn.Embedding(VOCAB, WIDTH), nn.Embedding(32, WIDTH)
        self.layers = nn.Sequential(Attention(None), Attention(mixer))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids, labels=None, position_ids=None):
        if position_ids is None or self.mixer == "own positions":
            position_ids = torch.arange(input_ids.shape[1])
        x = self.layers(self.embed(input_ids) + self.place(position_ids))
        logits = self.head(x).float()
        if labels is None:
            return {"logits": logits}
        if self.mixer == "own shift":
            return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        if self.mixer == "router loss":
            loss = loss + x.flatten(0, 1).mean(0).square().sum()
        return {"loss": loss, "logits": logits}


def make_model(kind="dense", mixer=None, config=None, **options):
    if kind == "custom":
        torch.manual_seed(0)
        return Custom(mixer)
    model = build(kind, **options)
    model.config.update({"use_cache": False} | (config or {}))
    return model


def make_accelerator(dp=1, kt=False, fsdp=None, **options):
    parallelism = ParallelismConfig(dp_shard_size=dp, cp_size=torch.distributed.get_world_size() // dp)
    if fsdp is not None:
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(2, auto_wrap_policy="transformer_based_wrap", **fsdp)
    with warnings.catch_warnings(action="ignore"):
        return Accelerator(parallelism_config=parallelism, kt_config=KTransformersPlugin(enabled=kt), **options)


def split(accelerator, batch):
    buffers = [tensor for tensor in batch.values() if tensor.ndim == 2]
    return accelerator.maybe_context_parallel(buffers=buffers, buffer_seq_dims=[1] * len(buffers))


def model_loss(model, batch):
    return model(**batch)["loss"]


def fit(model, accelerator=None, style="plain", length=16, loss_of=model_loss, steps=3):
    """Without an accelerator, this is one plain process."""
    optimizer, record, rows = make_optimizer(model), Record(), slice(None)
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
        count = ROWS // accelerator.parallelism_config.dp_shard_size
        rows = slice(count * accelerator.data_parallel_shard_rank, count * (accelerator.data_parallel_shard_rank + 1))
    model.train()
    for step in range(steps):
        batch = {name: tensor[rows] for name, tensor in make_batch(step, style, length).items()}
        with split(accelerator, batch) if accelerator else nullcontext():
            loss = loss_of(model, batch)
            accelerator.backward(loss) if accelerator else loss.backward()
        record.losses.append((accelerator.reduce(loss.detach(), "mean") if accelerator else loss).item())
        record.grads = record.grads or gradients(model)
        record.norms.append((accelerator or nn.utils).clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    weights = accelerator.get_state_dict(model) if accelerator else model.state_dict()
    record.weights = {name: value.clone() for name, value in weights.items()}
    return record


def fit_split(model_options, accelerator_options, **options):
    return fit(make_model(**model_options), make_accelerator(**accelerator_options), **options)


def refusal(function, *args, **kwargs):
    """The message, returned so that the ranks live on."""
    try:
        function(*args, **kwargs)
    except (ValueError, NotImplementedError) as error:
        return str(error)
    return "no error"


def assert_refused(messages, words):
    for message in messages:
        assert "context parallel" in message and words in message, message
