"""`Trainer`'s checkpoints with KT on."""

import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments

from accelerate_kt.checkpoint import pretrained
from helpers.checkpoints import contents, fail_to_write
from helpers.epochs import Shuffler, stop_workers
from helpers.ranks import heard
from helpers.trainer import ROWS, fit, make_trainer

LORA, FULL = {"kind": "qwen", "mode": "lora"}, {"kind": "granite", "mode": "full"}


def fit_layer_by_layer(*args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "PART_BYTES", 1)
        return fit(*args, **kwargs)


@pytest.mark.sampled
@pytest.mark.parametrize("options", [LORA, FULL], ids=str)
@pytest.mark.parametrize(
    ("saving", "layout", "loading"), [(1, "", 2), (2, "SHARDED_STATE_DICT", 1), (2, "FULL_STATE_DICT", 1)]
)
def test_resume_on_another_number_of_ranks(ranks, tmp_path, options, saving, layout, loading):
    expected = ranks(saving).run(fit_layer_by_layer, tmp_path / "whole", options, state_dict_type=layout)[0][1]
    resumed = ranks(loading).run(fit, tmp_path / "resumed", options, tmp_path / "whole" / "checkpoint-1")[0][1]
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=2e-5)
    if options is FULL and layout != "SHARDED_STATE_DICT":
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "checkpoint-3")
        torch.testing.assert_close(saved.state_dict(), expected, rtol=0, atol=0)


def fit_with_extras(folder, resume, seed):
    """Shuffled data, dropout, a schedule, a norm that trains beside the adapter, and a frozen second adapter."""
    trainer = make_trainer(
        folder, LORA, train_sampling_strategy="random", lr_scheduler_type="cosine", max_steps=7, save_steps=4
    )
    trainer.model.get_base_model().model.norm.requires_grad_(True)
    trainer.model.get_base_model().model.layers[0].self_attn.attention_dropout = 0.3
    torch.manual_seed(seed)
    trainer.model.add_adapter("reference", trainer.model.peft_config["default"])
    torch.manual_seed(0)  # from which the sampler takes its own
    trainer.train(resume_from_checkpoint=resume)
    return {name: value.clone() for name, value in trainer.accelerator.get_state_dict(trainer.model).items()}


@pytest.mark.parametrize(("size", "is_moved"), [(1, True), (1, False), (2, True)])
def test_everything_continues(ranks, tmp_path, monkeypatch, size, is_moved):
    if not is_moved:  # as a quantized model is not
        monkeypatch.setattr(TrainingArguments, "place_model_on_device", False)
    expected = ranks(size).run(fit_with_extras, tmp_path / "whole", None, 1)[0]
    checkpoint = tmp_path / "whole" / "checkpoint-4"
    resumed = ranks(size).run(fit_with_extras, tmp_path / "resumed", checkpoint, 2)[0]
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def fit_on_other_loaders(folder, resume, data):
    arguments = {"max_steps": 5, "gradient_accumulation_steps": 1, "per_device_train_batch_size": len(ROWS) // 2}
    if data == "persistent":
        arguments |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        arguments |= {"train_sampling_strategy": "random", "eval_strategy": "steps", "eval_steps": 2}
    trainer = make_trainer(folder, LORA, save_strategy="no" if resume else "steps", **arguments)
    trainer.model.get_base_model().model.layers[0].self_attn.attention_dropout = 0.3
    if data == "own sampler":
        trainer._get_train_sampler = lambda dataset: Shuffler(len(dataset))
    trainer.train(resume_from_checkpoint=resume)
    stop_workers(trainer.accelerator)
    return trainer.model.state_dict()


@pytest.mark.parametrize("data", ["persistent", "own sampler"])
def test_the_order_continues_from_the_end_and_the_middle_of_an_epoch(ranks, tmp_path, data):
    expected = ranks(1).run(fit_on_other_loaders, tmp_path / "whole", None, data)
    for step in (2, 3):
        checkpoint = tmp_path / "whole" / f"checkpoint-{step}"
        resumed = ranks(1).run(fit_on_other_loaders, tmp_path / "resumed", checkpoint, data)
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def resume_with_other_groups(folder):
    trainer = make_trainer(folder, FULL)
    trainer.get_decay_parameter_names = lambda model: []
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    with pytest.raises(ValueError, match="other parameter groups"):
        trainer.train(resume_from_checkpoint=True)
    after = trainer.accelerator.get_state_dict(trainer.model)
    if trainer.accelerator.is_main_process:
        torch.testing.assert_close(dict(after), before, rtol=0, atol=0)


@pytest.mark.parametrize("size", [1, 2])
def test_other_optimizer_groups_are_refused_before_the_weights_change(ranks, tmp_path, size):
    ranks(size).run(fit, tmp_path, FULL, max_steps=1)
    ranks(size).run(resume_with_other_groups, tmp_path)


def fit_with_a_new_head(folder, resume, seed):
    trainer = make_trainer(folder, LORA | {"modules_to_save": ["lm_head"]}, max_steps=2)
    torch.nn.init.normal_(trainer.model.lm_head.original_module.weight, generator=torch.Generator().manual_seed(seed))

    class AlsoSaveState(TrainerCallback):
        def on_save(self, args, state, control, **_):
            trainer.accelerator.save_state(f"{args.output_dir}/checkpoint-{state.global_step}")

    trainer.add_callback(AlsoSaveState)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


def test_a_head_that_starts_at_random_and_a_callback_that_saves_too(ranks, tmp_path):
    (expected,) = ranks(1).run(fit_with_a_new_head, tmp_path / "whole", None, 1)
    (resumed,) = ranks(1).run(fit_with_a_new_head, tmp_path / "resumed", tmp_path / "whole" / "checkpoint-1", 2)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_the_best_checkpoint_is_found_after_its_run_has_moved(ranks, tmp_path):
    arguments = {"eval_strategy": "steps", "metric_for_best_model": "loss", "greater_is_better": True}
    ranks(1).run(fit, tmp_path / "first", LORA, max_steps=2, **arguments)
    run = (tmp_path / "first").rename(tmp_path / "moved")
    ranks(1).run(fit, run, LORA, True, save_total_limit=1, **arguments)
    assert sorted(os.listdir(run)) == ["checkpoint-1", "final"]


def resume_latest(folder, **arguments):
    with heard() as said:
        return fit(folder, LORA, True, **arguments)[1], said


@pytest.mark.parametrize("size", [1, 2])
def test_unfinished_checkpoints_are_passed_over_and_do_not_count(ranks, tmp_path, size):
    expected = ranks(size).run(fit, tmp_path, LORA)[0][1]
    shutil.rmtree(tmp_path / "checkpoint-2")
    for name in ("kt_checkpoint.json", "trainer_state.json"):
        (tmp_path / "checkpoint-3" / name).unlink()
    (tmp_path / "checkpoint-3").rename(tmp_path / "checkpoint-8")
    resumed, said = ranks(size).run(resume_latest, tmp_path, save_total_limit=2)[0]
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert any("checkpoint-8: that checkpoint was never finished. checkpoint-1 is" in line for line in said)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-3", "checkpoint-8", "final"]


@pytest.mark.parametrize("size", [1, 2])
def test_the_best_checkpoint_is_kept_and_loaded(ranks, tmp_path, size):
    expected = ranks(size).run(fit, tmp_path / "short", LORA, max_steps=1)[0][1]
    arguments = {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 2}
    run = tmp_path / "run"
    best = ranks(size).run(fit, run, LORA, metric_for_best_model="loss", greater_is_better=True, **arguments)[0][1]
    torch.testing.assert_close(best, expected, rtol=0, atol=0)
    assert sorted(os.listdir(run)) == ["checkpoint-1", "checkpoint-3", "final"]
    for name in ("checkpoint-1", "checkpoint-3"):
        state = json.loads((run / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(run / "checkpoint-1")


def resume_error(folder, options):
    with pytest.raises(Exception) as caught:
        fit(folder, options, True)
    return str(caught.value)


def fit_on_a_full_disk(folder, layout):
    trainer = make_trainer(folder, LORA, state_dict_type=layout, save_total_limit=1)
    fail_to_write(trainer.train, 0, [2000])


@pytest.mark.parametrize(("size", "layout"), [(1, ""), (2, "FULL_STATE_DICT")])
def test_faults(ranks, tmp_path, size, layout):
    ranks(size).run(fit, tmp_path, LORA, max_steps=1, state_dict_type=layout)
    before = contents(tmp_path)
    ranks(size).run(fit_on_a_full_disk, tmp_path, layout)
    assert contents(tmp_path) == before

    for message in ranks(size).run(resume_error, tmp_path, LORA | {"seed": 1}):
        assert "belongs to another base model" in message
    if size == 1:
        manifest = (tmp_path / "checkpoint-1" / "kt_checkpoint.json").rename(tmp_path / "aside")
        assert "kt_checkpoint.json is missing" in ranks(1).run(resume_error, tmp_path, LORA)[0]
        manifest.rename(tmp_path / "checkpoint-1" / "kt_checkpoint.json")
    (optimizer,) = (tmp_path / "checkpoint-1").glob("optimizer.*")
    optimizer.unlink()
    for message in ranks(size).run(resume_error, tmp_path, LORA):
        assert f"{optimizer} is missing" in message
