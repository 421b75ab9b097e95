"""`stats`, its figures in Trainer's log, and the profiler's ranges."""

import time

import pytest
import torch
from transformers import TrainerCallback

from accelerate_kt import stats
from helpers.models import build
from helpers.trainer import fit, make_trainer
from helpers.training import BATCH, LENGTH, batch, make_accelerator, prepared, train_prepared


def stats_after_a_step(options):
    job = prepared(options)
    assert stats(job[1]).tokens == stats(job[1]).tokens_per_second == 0
    start = time.perf_counter()
    train_prepared(*job, range(1))
    return stats(job[1]), time.perf_counter() - start


def routing_of(model, kind):
    def note(_, args, out):
        load.append(out.topk(2)[1] if kind == "module_list" else out[2])

    load = []
    for name, module in model.named_modules():
        if name.endswith("router" if kind == "module_list" else ".gate"):
            module.register_forward_hook(note)
    model(input_ids=batch(0), labels=batch(0))
    return torch.stack([ids.flatten().bincount(minlength=4) for ids in load])


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("kind", "checkpointing"), [("qwen", "non-reentrant"), ("module_list", "reentrant")])
def test_counts_are_the_routers_over_all_ranks_and_replays_do_not_count(ranks, size, kind, checkpointing):
    for figures, seconds in ranks(size).run(stats_after_a_step, {"kind": kind, "checkpointing": checkpointing}):
        assert torch.equal(figures.expert_load, routing_of(build(kind), kind))
        assert figures.tokens == BATCH * LENGTH
        assert 0 < figures.seconds <= seconds and figures.tokens_per_second == figures.tokens / figures.seconds
        assert (
            figures.host_experts_share > 0 and figures.copies_share == 0 and (figures.waiting_share > 0) == (size > 1)
        )
        assert figures.host_experts_share + figures.waiting_share < 1


def test_a_difference_covers_the_time_between():
    _, model, _ = job = prepared({"kind": "qwen"})
    train_prepared(*job, range(2))
    before = stats(model)
    assert (stats(model) - before).host_experts_share == pytest.approx(0, abs=1e-6)
    with torch.no_grad():
        model(input_ids=batch(0)[:1, :1])
    since = stats(model) - before
    assert (since.tokens, since.expert_load.sum()) == (1, 4) and since.scalars()["load_imbalance"] == 2
    with pytest.raises(ValueError, match="no experts on the engine"):
        stats(build("dense"))


@pytest.mark.parametrize("trl", [False, True])
def test_trainer_logs_the_scalars(ranks, tmp_path, trl):
    for entry in ranks(1).run(fit, tmp_path, {"kind": "qwen", "mode": "lora"}, trl=trl, save_strategy="no")[0][0]:
        assert entry["kt_tokens_per_second"] > 0 and 0 < entry["kt_host_experts_share"] < 1
        assert entry["kt_copies_share"] == entry["kt_waiting_share"] == 0 and entry["kt_load_imbalance"] >= 1


def train_twice_with_other_logs(folder):
    class Chatty(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            trainer.log({"mine": 1})

    trainer = make_trainer(folder, {"kind": "qwen"}, save_strategy="no", eval_strategy="steps", eval_steps=2)
    trainer.add_callback(Chatty())
    trainer.train()
    time.sleep(1)
    runtime = trainer.train().metrics["train_runtime"]
    return [entry["kt_tokens_per_second"] for entry in trainer.state.log_history if "loss" in entry], runtime


def test_a_log_covers_its_own_steps_alone(ranks, tmp_path):
    ((speeds, runtime),) = ranks(1).run(train_twice_with_other_logs, tmp_path)
    assert len(speeds) == 3 and sum(BATCH * LENGTH / speed for speed in speeds) < runtime + 0.5


def test_the_profiler_sees_the_engine():
    model = make_accelerator().prepare(build("qwen", "lora"))
    with torch.profiler.profile() as profile:
        model(input_ids=batch(0), labels=batch(0)).loss.backward()
    assert {"kt::layer", "kt::adapters", "kt::host_experts"} <= {event.key for event in profile.key_averages()}
