"""TRL's trainers and `Trainer`, with what people write around them, against one plain process.

Every parameter's gradient and update is compared, since a loss can be right while a gradient is not. `make test` runs
the combinations that have gone wrong and a seeded part of the rest. `make test-trainers` runs all.
"""

import itertools
import math
import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import accelerate_kt
from accelerate_kt.fsdp2.units import reshard
from helpers import jobs
from helpers.jobs import Job
from helpers.loading import launched, rounded_to
from helpers.models import build, with_lora
from helpers.training import batch, make_accelerator

FRONTS = ("sft", "dpo", "kto", "grpo", "reward", "trainer", "classifier")
TUNINGS = ("lora", "all-linear", "modules_to_save", "tokens", "full")
EXTRAS = ("none", "multimodal", "router_loss", "accumulation", "reference", "int4")
ALWAYS = [
    ("sft", "modules_to_save", "none", 2),
    ("sft", "full", "multimodal", 2),
    ("trainer", "full", "router_loss+accumulation", 2),
    ("classifier", "lora", "accumulation", 2),
    ("dpo", "lora", "reference+int4", 2),
]


def is_possible(front, tuning, extra, size):
    has_scores = front in ("reward", "classifier")
    return {
        "multimodal": not has_scores,
        "router_loss": not has_scores,
        "reference": front in ("dpo", "kto"),
        "int4": tuning != "full",
    }.get(extra, True)


def cases():
    every = [case for case in itertools.product(FRONTS, TUNINGS, EXTRAS, (1, 2)) if is_possible(*case)]
    generator = random.Random(0)
    pairs = list(itertools.product(FRONTS, (1, 2)))
    drawn = [generator.choice([case for case in every if (case[0], case[3]) == pair]) for pair in pairs]
    part = drawn[::4] + drawn[3::4]  # each front end once, on one rank and on two in turn
    return list(dict.fromkeys([*ALWAYS, *(every if os.environ.get("ALL_JOBS") else part)]))


def with_kt(function, *args, **kwargs):
    launched()
    return function(*args, **kwargs)


def in_int4(base, job, folder):
    """The checkpoint with the values that its experts have in int4."""
    rounded_to(jobs.auto_class(job).from_pretrained(base, dtype=torch.float32), "int4").save_pretrained(folder)
    jobs.tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("front", "tuning", "extra", "size"), cases())
def test_every_gradient_and_update_matches(ranks, tmp_path, front, tuning, extra, size):
    flags = {name: name in extra for name in ("multimodal", "router_loss", "reference")}
    job = Job(front, tuning, accumulation=1 + ("accumulation" in extra), **flags)
    base, settings = jobs.write_checkpoint(tmp_path / "base", job), {}
    plain_base = base
    if "int4" in extra:
        plain_base, settings = in_int4(base, job, tmp_path / "int4"), {"expert_weight_format": "int4"}
    [expected] = ranks(1).run(jobs.run, job, plain_base, tmp_path / "plain", size)
    assert expected.summary.expert_layers == 0
    for outcome in ranks(size).run(with_kt, jobs.run, job, base, tmp_path / "kt", size, **settings):
        assert outcome.summary.expert_layers == 2
        jobs.assert_same_training(outcome, expected, "fp32")


def first_dpo_loss(job, base, output):
    os.environ["ACCELERATE_KT_EXPERT_WEIGHT_FORMAT"] = "int4"
    trainer = jobs.make_trainer(job, base, output, 2)
    reshard(trainer.model)
    assert accelerate_kt.describe(trainer.ref_model or trainer.model).local_experts == 4  # half of them
    for name, parameter in trainer.model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    trainer.train()
    return trainer.state.log_history[0]["loss"]


@pytest.mark.parametrize("has_reference", [False, True])
def test_precomputed_log_probabilities_come_from_the_quantized_experts(ranks, tmp_path, has_reference):
    options = {"precompute_ref_log_probs": True, "router_aux_loss_coef": 0.0, "max_steps": 1}
    job = Job("dpo", reference=has_reference, options=tuple(options.items()))
    losses = ranks(2).run(with_kt, first_dpo_loss, job, jobs.write_checkpoint(tmp_path / "base", job), tmp_path)
    assert losses == pytest.approx([math.log(2)] * 2, abs=1e-5)


def cache_key(base, form):
    import trl.trainer.dpo_trainer
    from accelerate import Accelerator

    from accelerate_kt.moe.weights.storage import on_disk_storage

    launched(form)
    Accelerator(cpu=True)
    key = trl.trainer.dpo_trainer.hash_module(model := AutoModelForCausalLM.from_pretrained(base))
    assert on_disk_storage(model.model.layers[0].mlp.experts.down_proj)
    return key


def test_cached_log_probabilities_are_kept_apart_by_the_experts_and_their_format(ranks, tmp_path):
    base = jobs.write_checkpoint(tmp_path / "base", Job("dpo"))
    model = AutoModelForCausalLM.from_pretrained(base)
    model.model.layers[1].mlp.experts.down_proj.data[-1, -1, -1] += 1
    model.save_pretrained(tmp_path / "edited")
    loads = [(base, None), (base, None), (base, "int4"), (tmp_path / "edited", None)]
    first, again, *others = (ranks(1).run(cache_key, *each)[0] for each in loads)
    assert first == again
    assert len({first, *others}) == 3


@pytest.mark.parametrize("size", [1, 2])
def test_a_reference_model_that_follows_the_policy(ranks, tmp_path, size):
    job = Job("dpo", "full", options=(("sync_ref_model", True), ("ref_model_sync_steps", 1)))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    [expected] = ranks(1).run(jobs.run, job, base, tmp_path / "plain", size)
    for outcome in ranks(size).run(with_kt, jobs.run, job, base, tmp_path / "kt", size):
        jobs.assert_same_training(outcome, expected, "fp32")


def sft_and_then_dpo(job, base, output):
    torch.manual_seed(0)
    first = jobs.make_trainer(Job("sft", job.tuning), base, output / "sft", 2)
    first.train()
    second = jobs.make_trainer(job, base, output / "dpo", 2, model=first.model)
    outcome = jobs.Outcome()
    jobs.train(second, outcome)
    return outcome


@pytest.mark.parametrize(
    ("tuning", "precomputes"),
    [("all-linear", True), ("full", False), ("modules_to_save", False), ("tokens", False)],
)
def test_one_model_through_two_trainers(ranks, tmp_path, tuning, precomputes):
    job = Job("dpo", tuning, options=(("precompute_ref_log_probs", precomputes),))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    [expected] = ranks(1).run(sft_and_then_dpo, job, base, tmp_path / "plain")
    for outcome in ranks(2).run(with_kt, sft_and_then_dpo, job, base, tmp_path / "kt"):
        jobs.assert_same_training(outcome, expected, "fp32")


def test_a_model_with_tied_embeddings_through_two_trainers(ranks, tmp_path):
    job = Job("dpo", "modules_to_save", options=(("precompute_ref_log_probs", True),))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    model.save_pretrained(base)
    [expected] = ranks(1).run(sft_and_then_dpo, job, base, tmp_path / "plain")
    assert sum("modules_to_save" in name for name in expected.grads) == 2
    for outcome in ranks(2).run(with_kt, sft_and_then_dpo, job, base, tmp_path / "kt"):
        jobs.assert_same_training(outcome, expected, "fp32")


def reference_logits(is_plain=False):
    """Of TRL's copy of a trained adapter whose embedding and head are tied."""
    model = build("qwen")
    model.config.tie_word_embeddings = True
    model.tie_weights()
    model = with_lora(model, "qwen", modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    model.get_input_embeddings().weight.data.mul_(2)
    if not is_plain:
        model = make_accelerator().prepare(model)
    model(input_ids=batch(0))
    model.add_adapter("ref", model.peft_config["default"])
    for name, parameter in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter.data)
    model.set_adapter("ref")
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    with torch.no_grad():
        return model(input_ids=batch(0)).logits


def test_a_reference_adapter_keeps_its_tied_weights(ranks):
    torch.testing.assert_close(ranks(2).run(reference_logits), [reference_logits(is_plain=True)] * 2)


def copy_an_embedding_that_is_a_unit():
    model = with_lora(build("qwen"), "qwen", modules_to_save=["embed_tokens"])
    model = make_accelerator(fsdp={"transformer_cls_names_to_wrap": ["Embedding"]}).prepare(model)
    with pytest.raises(ValueError, match=r"cannot copy `.*embed_tokens`.*from_pretrained"):
        model.add_adapter("ref", model.peft_config["default"])


def test_a_second_trainer_says_what_it_cannot_copy(ranks):
    ranks(2).run(copy_an_embedding_that_is_a_unit)


def trained_with_kt_off(load, base, output):
    model = load(base, dtype=torch.float32)
    job = Job("sft", "full")
    jobs.train(jobs.make_trainer(job, base, output, model=model), outcome := jobs.Outcome())
    return outcome


def test_our_from_pretrained_trains_as_stock_with_kt_off(ranks, tmp_path):
    base = jobs.write_checkpoint(tmp_path / "base", Job("sft"))
    loads = (accelerate_kt.from_pretrained, AutoModelForCausalLM.from_pretrained)
    jobs.assert_same_training(*(ranks(1).run(trained_with_kt_off, load, base, tmp_path)[0] for load in loads), "fp32")


@pytest.mark.parametrize("front", ["trainer", "sft"])
def test_a_balancing_loss_under_reentrant_checkpointing_is_refused(ranks, tmp_path, front):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    job = Job(front, router_loss=True, options=tuple(options.items()))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    if front == "sft":  # whose own coefficient counts, whatever the model's is
        AutoConfig.from_pretrained(base, router_aux_loss_coef=0.0).save_pretrained(base)
        job = Job(front, options=(*job.options, ("router_aux_loss_coef", 0.5)))
    with pytest.raises(ValueError, match=r"balancing loss off.*'use_reentrant': False"):
        ranks(1).run(with_kt, jobs.run, job, base, tmp_path / "kt")
