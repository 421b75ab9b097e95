"""The user's path from end to end, under the real launcher, against stock in one process.

`make test-gpu` runs a seeded part, in which each front end meets both numbers of ranks, LoRA and full fine-tuning.
`make test-gpu-all` runs every combination.
"""

import dataclasses
import itertools
import os
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from accelerate_kt.cli.export.command import main as export
from accelerate_kt.moe.ops import schedule
from helpers import jobs
from helpers.jobs import Job

FRONTS = ("sft", "trainer", "loop", "dpo", "grpo")
SETTINGS = (1, 2), ("lora", "full"), ("cpu", "gpu", "auto"), ("bf16", "fp32", "fp16")
FEW, MANY = 4, 96  # experts


def cases():
    generator = random.Random(0)
    for front in FRONTS:
        shuffled = [generator.sample(values, len(values)) for values in SETTINGS]
        part = [[values[index % len(values)] for values in shuffled] for index in (1, 2)]
        for size, tuning, device, precision in itertools.product(*SETTINGS) if os.environ.get("ALL_JOBS") else part:
            marks = [pytest.mark.needs("trl")] * (front in jobs.TRL)
            yield pytest.param(front, tuning, precision, device, size, marks=marks)


def run_with_small_groups(*args, **kwargs):
    """A real layer is many groups, and the GPU's budget is a few of them. So here a group is one expert."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "STREAMED_WEIGHTS", 3 * jobs.WIDTH * jobs.INNER)
        return jobs.run(*args, **kwargs)


@pytest.mark.sampled
@pytest.mark.parametrize(("front", "tuning", "precision", "device", "size"), list(cases()))
def test_matches_stock_and_keeps_experts_off_the_gpu(ranks, stock, tmp_path, front, tuning, precision, device, size):
    job = Job(front, tuning, precision)

    def run(base, name, **options):
        settings = {"expert_device": device} | ({"stream_threshold": 12} if device == "auto" else {})
        return ranks(size).run(run_with_small_groups, job, base, tmp_path / name, size, **options, **settings)

    base, tolerance = jobs.write_checkpoint(tmp_path / "base", job, FEW), jobs.TOLERANCES[job.precision]
    expected = stock(jobs.run, job, base, tmp_path / "stock", size)
    assert expected.summary.expert_layers == 0

    outcomes = run(base, "first")
    for outcome in outcomes:
        assert (outcome.summary.expert_layers, outcome.summary.local_experts) == (2, 8 // size)
        assert outcome.summary.stream_threshold == {"cpu": None, "gpu": 0, "auto": 12}[device]
        jobs.assert_same_training(outcome, expected, job.precision)
        assert outcome.evaluation == pytest.approx(expected.evaluation, rel=tolerance / 10, abs=tolerance / 10)
        assert (outcome.logits - expected.logits).norm() <= tolerance * expected.logits.norm()
        assert job.precision != "fp32" or torch.equal(outcome.generated, expected.generated)

    resumed = run(base, "resumed", resume=tmp_path / "first" / "checkpoint-2")[0]
    jobs.assert_close_by_name(
        dataclasses.replace(resumed, start=outcomes[0].start).updates,
        outcomes[0].updates,
        tolerance / 10,
        "resumed update",
    )

    named = ["--base", base] if job.tuning == "full" else []  # a whole model does not say where it came from
    assert export([str(tmp_path / "first" / "final"), str(tmp_path / "merged"), *named]) == 0
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    logits = merged(torch.tensor(jobs.PROMPT)).logits[:, -1]
    assert (logits - expected.logits).norm() <= 0.04 * expected.logits.norm()  # it is in the base's type, bf16

    many = run(jobs.write_checkpoint(tmp_path / "many", job, MANY), "more")
    one_stack = (MANY - FEW) * jobs.WIDTH * jobs.INNER * 2  # what a layer's smaller one has gained, in bf16
    assert all(more.peak - fewer.peak < one_stack for more, fewer in zip(many, outcomes, strict=True))
