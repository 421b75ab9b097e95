"""A bad checkpoint changes nothing in the job, and a failed save changes nothing on the disk."""

import json
import shutil

import pytest
import torch

from helpers.checkpoints import FULL, SHARDED, contents, fail_to_write, held, save_then_go_on, start
from helpers.training import train_prepared

LORA = {"kind": "grouped", "mode": "lora"}
LAYOUTS = pytest.mark.parametrize(("size", "fsdp"), [(1, None), (2, FULL), (2, SHARDED)], ids=str)


def load_errors(folders, options, fsdp, change=None):
    accelerator, model, optimizer = start(options, fsdp)
    train_prepared(accelerator, model, optimizer, range(5, 6))
    if change is not None:
        change(accelerator, optimizer)
    before, messages = held(model, optimizer), []
    for folder in folders:
        with pytest.raises(Exception) as caught:
            accelerator.load_state(folder)
        torch.testing.assert_close(held(model, optimizer), before, rtol=0, atol=0)
        messages.append(str(caught.value))
    return messages


def save_twice(folder, fsdp):
    job = start(LORA, fsdp)
    for step in range(2):
        train_prepared(*job, range(step, step + 1))
        torch.rand(1)
        job[0].save_state(folder / str(step))


@LAYOUTS
def test_a_missing_truncated_or_foreign_file_is_named_on_every_rank(ranks, tmp_path, size, fsdp):
    ranks(size).run(save_twice, tmp_path, fsdp)
    foreign, cases = contents(tmp_path / "0"), {}
    for name, data in contents(tmp_path / "1").items():
        assert foreign[name] != data
        for damaged in (None, data[: len(data) // 2], foreign[name]):
            folder = shutil.copytree(tmp_path / "1", tmp_path / f"case-{len(cases)}")
            (folder / name).unlink() if damaged is None else (folder / name).write_bytes(damaged)
            cases[folder] = name.name
    for messages in ranks(size).run(load_errors, list(cases), LORA, fsdp):
        for name, message in zip(cases.values(), messages, strict=True):
            assert name in message


def add_a_schedule(accelerator, optimizer):
    accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 1))


def regroup(accelerator, optimizer):
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()]})


def register_an_object(accelerator, optimizer):
    accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))


@LAYOUTS
def test_another_job_is_refused(ranks, tmp_path, size, fsdp):
    lora, full = tmp_path / "lora", tmp_path / "full"
    ranks(size).run(save_then_go_on, lora, LORA, fsdp)
    ranks(size).run(save_then_go_on, full, {"kind": "grouped", "experts": 5}, fsdp)
    (tmp_path / "empty").mkdir()
    for folder, options, change, expected in [
        (lora, LORA | {"seed": 1}, None, "belongs to another base model"),
        (lora, LORA, regroup, "other parameter groups"),
        (lora, LORA, add_a_schedule, "scheduler.bin"),
        (lora, LORA, register_an_object, "custom_checkpoint_0.pkl"),
        (full, {"kind": "grouped", "experts": 4}, None, "is (5, 16), not (4, 16)"),
        (full, LORA, None, "and this model does not"),
        (tmp_path / "empty", LORA, None, "has none of pytorch_model_fsdp"),
        (tmp_path / "nowhere", LORA, None, "the folder does not exist"),
    ]:
        for (message,) in ranks(size).run(load_errors, [folder], options, fsdp, change):
            assert expected in message
            assert str(folder) in message


def test_a_newer_format_is_refused_and_a_deliberate_change_is_allowed(tmp_path):
    save_then_go_on(tmp_path, LORA)
    path = tmp_path / "kt_checkpoint.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    assert "Install a newer one" in load_errors([tmp_path], LORA, None)[0]

    state = torch.load(tmp_path / "optimizer.bin")
    state["param_groups"][0]["lr"] = 0.5
    torch.save(state, tmp_path / "optimizer.bin")
    del manifest["files"]["optimizer.bin"]
    path.write_text(json.dumps(manifest, indent=2), "utf-8-sig", newline="\r\n")  # as Notepad saves it
    accelerator, _, optimizer = start(LORA)
    accelerator.load_state(tmp_path)
    assert optimizer.param_groups[0]["lr"] == 0.5


def save_on_a_full_disk(folder, fsdp, failing_rank):
    accelerator, model, optimizer = start(LORA, fsdp)
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(folder)
    saved = held(model, optimizer)
    train_prepared(accelerator, model, optimizer, range(1, 2))
    limits = (0, 3000, 14_000) if failing_rank else (0, 3000, 25_000)
    fail_to_write(lambda: accelerator.save_state(folder), failing_rank, limits)
    accelerator.load_state(folder)
    torch.testing.assert_close(held(model, optimizer), saved, rtol=0, atol=0)
    accelerator.save_state(folder)


@LAYOUTS
def test_a_failed_write_is_an_error_on_every_rank_and_the_job_can_go_on(ranks, tmp_path, size, fsdp):
    for failing_rank in range(size):
        ranks(size).run(save_on_a_full_disk, tmp_path / str(failing_rank), fsdp, failing_rank)
    assert not list(tmp_path.rglob("*.unfinished"))
