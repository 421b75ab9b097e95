"""A plain loop with `maybe_context_parallel`, against one plain process."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, IterableDataset

from helpers.context_parallel import (
    assert_refused,
    fit,
    fit_split,
    make_accelerator,
    make_batch,
    make_model,
    model_loss,
    refusal,
    split,
)
from helpers.models import VOCAB, WIDTH
from helpers.training import assert_matches, relative_error

ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def outside_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"])["logits"].flatten(0, 1), batch["labels"].flatten())


def reweighted_loss(model, batch):
    """As a careful script for upstream does."""
    share = (batch["labels"] != -100).sum().float()
    total = share.clone()
    if not torch.distributed.is_initialized():
        return outside_loss(model, batch)
    torch.distributed.all_reduce(total)
    return outside_loss(model, batch) * share / total * torch.distributed.get_world_size()


def tuple_loss(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"], return_dict=False)[0]


CASES = {
    "no positions, no shifted labels": ({}, {}, {}),
    "left padding": ({}, {}, {"style": "left", "length": 15}),
    "right padding, by position": ({"mode": "lora"}, {}, {"style": "right", "loss_of": tuple_loss}),
    "packed": ({}, {}, {"style": "packed", "length": 13}),
    "packed, which a cache makes Transformers ignore": ({"config": {"use_cache": True}}, {}, {"style": "packed"}),
    "a 4-D mask": ({}, {}, {"style": "blocks"}),
    "a loss outside the model": ({}, {}, {"style": "shifted", "length": 11, "loss_of": outside_loss}),
    "a loss that the script weights": ({}, {}, {"style": "shifted", "loss_of": reweighted_loss}),
    "reentrant checkpointing": ({"checkpointing": "reentrant"}, {}, {"style": "packed"}),
    "FSDP's checkpointing": ({}, {"fsdp": {"activation_checkpointing": True}}, {"style": "left"}),
    "a custom model": ({"kind": "custom"}, {}, {"style": "shifted", "length": 9}),
    "a bidirectional model": ({"kind": "custom", "mixer": "bidirectional"}, {}, {"style": "shifted"}),
    "a router loss": ({"kind": "granite", "config": ROUTER_LOSS}, {}, {"style": "left", "length": 15}),
    "host experts": ({"kind": "qwen", "config": ROUTER_LOSS}, {"kt": True}, {"style": "packed", "length": 15}),
    "host experts with LoRA": ({"kind": "qwen", "mode": "lora", "checkpointing": "non-reentrant"}, {"kt": True}, {}),
}


@pytest.mark.parametrize(("model", "accelerator", "options"), CASES.values(), ids=CASES)
def test_matches(ranks, model, accelerator, options):
    assert_matches(ranks(2).run(fit_split, model, accelerator, **options), fit(make_model(**model), **options))


@pytest.mark.parametrize(("dp", "kt"), [(1, False), (2, False), (2, True)])
def test_matches_on_four_ranks(ranks, dp, kt):
    model, options = {"kind": "qwen"}, {"style": "left", "length": 13}
    assert_matches(ranks(4).run(fit_split, model, {"dp": dp, "kt": kt}, **options), fit(make_model(**model), **options))


def test_bf16(ranks):
    record, _ = ranks(2).run(fit_split, {}, {"mixed_precision": "bf16"}, style="left", steps=1)
    assert relative_error(record.grads, fit(make_model(), style="left", steps=1).grads) < 0.05


def test_compiled(ranks):
    records = ranks(2).run(fit_split, {}, {"dynamo_backend": "eager"}, style="left", steps=2)
    expected = fit(make_model(), style="left", steps=2)
    torch.testing.assert_close((records[0].losses, records[0].norms), (expected.losses, expected.norms), **CLOSE)


CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def grouped_model():
    torch.manual_seed(0)
    config = make_model().config
    config.update({"num_key_value_heads": 1})
    return transformers.AutoModelForCausalLM.from_config(config)


def random_batches():
    choose = random.Random(0)
    styles = ["plain", "left", "right", "packed", "blocks"]
    return [make_batch(seed, choose.choice(styles), choose.randint(4, 31)) for seed in range(20)]


@torch.no_grad()
def evaluate_random_batches():
    accelerator = make_accelerator()
    model, results = accelerator.prepare(grouped_model()), []
    for batch, original in zip(random_batches(), random_batches(), strict=True):
        with split(accelerator, batch):
            output = model(**batch)
        torch.testing.assert_close(batch, original)
        results.append((output.loss.item(), output.logits.shape[1], model(**batch).loss.item()))
    return results


def test_any_batch_gives_each_rank_the_whole_loss_from_half_of_the_tokens(ranks):
    model = grouped_model()
    for batch, *results in zip(random_batches(), *ranks(2).run(evaluate_random_batches), strict=True):
        losses, widths, losses_outside = zip(*results, strict=True)
        torch.testing.assert_close([*losses, *losses_outside], [model(**batch).loss.item()] * 4, **CLOSE)
        assert sum(widths) == batch["input_ids"].shape[1] and max(widths) - min(widths) <= 1


def split_views():
    data = torch.arange(18).view(2, 9)
    inputs, targets = data[:, :-1], data[:, 1:]
    with make_accelerator().maybe_context_parallel([inputs, targets, inputs], [1, -1, 1], {targets}):
        assert torch.equal(inputs + 1, targets)
    assert torch.equal(data, torch.arange(18).view(2, 9)) and torch.equal(inputs, data[:, :-1])
    return targets[0].tolist()


def test_buffers_may_be_views_of_one_tensor(ranks):
    assert ranks(2).run(split_views) == [[1, 2, 7, 8], [3, 4, 5, 6]]


MIXERS = {
    "softmax": "changes when a sequence is split",
    "imported": "changes when a sequence is split",
    "recurrence": "changes when a sequence is split",
    "pooling": "changes when a sequence is split",
    "own positions": "the input of attention number 1 changes",
    "own shift": "shifted before",
    "router loss": "its loss changes",
    "convolution": "Conv1d",
    "window": "its own attention mask",
}


@pytest.mark.sampled
@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_custom_model_that_mixes_tokens_unseen_is_refused(ranks, mixer, precision):
    options = {"kind": "custom", "mixer": mixer}, {"mixed_precision": precision}
    assert_refused(ranks(2).run(refusal, fit_split, *options, style="shifted", steps=1), MIXERS[mixer])


def fit_family(name, auto="AutoModelForCausalLM", attention=None, **settings):
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(name, **sizes | settings)
    fit(getattr(transformers, auto).from_config(config, attn_implementation=attention), make_accelerator(), steps=1)


FAMILIES = {
    "eager": ("llama", {"attention": "eager"}, "sdpa"),
    "sliding window": ("mistral", {"sliding_window": 12}, "sliding"),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv"),
    "state space": ("mamba", {}, "Mamba"),
    "token labels": ("llama", {"auto": "AutoModelForTokenClassification", "num_labels": VOCAB}, "loss changes"),
    "dynamic rotary": (
        "llama",
        {"max_position_embeddings": 14, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        "Past 14 tokens",
    ),
}


@pytest.mark.parametrize(("name", "settings", "words"), FAMILIES.values(), ids=FAMILIES)
def test_a_family_that_cannot_be_split_is_refused(ranks, name, settings, words):
    assert_refused(ranks(2).run(refusal, fit_family, name, **settings), words)


def misuse(kind):
    accelerator = make_accelerator()
    model = accelerator.prepare(make_model(checkpointing="reentrant").train())
    batch = make_batch(accelerator.process_index * (kind == "different batches"), length=3 if kind == "short" else 16)
    if kind == "two lengths":
        batch["labels"] = batch["labels"][:, 1:]
    with split(accelerator, {"labels": batch["labels"]} if kind == "input not listed" else batch):
        if kind == "local positions":
            batch["position_ids"] = torch.arange(8)[None]
        elif kind == "labels changed":
            batch["labels"].fill_(5)
        elif kind == "shift inside":
            logits = model(batch["input_ids"]).logits
            F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
        elif kind == "Transformers' shift inside":
            model.loss_function(model(batch["input_ids"]).logits, batch["input_ids"], VOCAB)
        elif kind == "unprepared model":
            make_model()(**batch)
        elif kind == "two masks":
            model(**batch, attention_mask=make_batch(0, "left")["attention_mask"])
        loss = model_loss(model, batch)
    loss.backward()


MISUSES = {
    "backward outside": "backward pass",
    "different batches": "different batches",
    "short": "cannot share 3 tokens",
    "two lengths": "[15, 16]",
    "input not listed": "`input_ids`",
    "local positions": "`position_ids`",
    "labels changed": "`labels`",
    "shift inside": "Shift them before",
    "Transformers' shift inside": "Shift them before",
    "unprepared model": "outside a prepared model",
    "two masks": "its own block",
}


@pytest.mark.parametrize("kind", MISUSES)
def test_a_loop_that_would_train_the_wrong_thing_is_refused(ranks, kind):
    assert_refused(ranks(2).run(refusal, misuse, kind), MISUSES[kind])


def loss_outside_the_block():
    with torch.no_grad():
        return make_accelerator().prepare(make_model())(**make_batch(0, "left")).loss


def test_masks_still_count_outside_the_block(ranks):
    torch.testing.assert_close(ranks(2).run(loss_outside_the_block)[0], make_model()(**make_batch(0, "left")).loss)


def first_step_under_autocast():
    accelerator, batch = make_accelerator(), make_batch(0)
    model = accelerator.prepare(make_model().train())
    with split(accelerator, batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
    return [name for name, parameter in model.named_parameters() if parameter.grad is None]


def test_the_trial_leaves_nothing_in_the_cache_of_autocast(ranks):
    assert ranks(2).run(first_step_under_autocast) == [[], []]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def streamed(dispatch=None):
    accelerator = make_accelerator(dp=2)
    accelerator.dataloader_config.dispatch_batches = dispatch
    return [batch.tolist() for batch in accelerator.prepare(DataLoader(Stream(), batch_size=2))]


def test_the_ranks_of_a_sequence_stream_the_same_batches(ranks):
    assert ranks(4).run(streamed) == [[[0, 1], [4, 5]]] * 2 + [[[2, 3], [6, 7]]] * 2
    assert_refused(ranks(4).run(refusal, streamed, True), "dispatch_batches")
