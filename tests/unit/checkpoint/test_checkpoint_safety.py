"""Saving harms nothing that a folder holds, and loading neither runs code from it nor leaves it."""

import dataclasses
import inspect
import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, merge_fsdp_weights, save_fsdp_model
from torch.distributed._shard import sharded_tensor

from helpers.checkpoints import SHARDED, contents, held, save_then_go_on, start
from helpers.exports import refusal
from helpers.loading import edit_json, load_and_prepare, save_checkpoint
from helpers.models import build
from helpers.training import make_accelerator, make_optimizer, train_prepared

LORA = {"kind": "qwen", "mode": "lora"}
MANIFEST = "kt_checkpoint.json"


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("mode", ["frozen", "full"])
@pytest.mark.parametrize("saved_by", ["its publisher", "save_pretrained", "save_model"])
def test_a_model_in_the_folder_is_untouched(tmp_path, saved_by, mode, safe):
    base = save_checkpoint(tmp_path)
    job = accelerator, model, optimizer = load_and_prepare(base, "qwen", mode)
    folder = base if saved_by == "its publisher" else tmp_path / "out"
    if saved_by != "its publisher":
        accelerator.save_state(folder, safe)
        model.save_pretrained(folder) if saved_by == "save_pretrained" else accelerator.save_model(
            model, folder, "1GB", safe
        )
    files = {name: data for name, data in contents(folder).items() if "model" in name.name}
    train_prepared(*job, range(1))
    for _ in range(2):
        accelerator.save_state(folder, safe)
    assert files and {name: data for name, data in contents(folder).items() if "model" in name.name} == files
    saved = held(model, optimizer)
    train_prepared(*job, range(1, 2))
    accelerator.load_state(folder)
    torch.testing.assert_close(held(model, optimizer), saved, rtol=0, atol=0)


def test_a_partial_file_never_has_a_whole_models_name(tmp_path):
    accelerator, *_ = start({"kind": "qwen", "mode": "full"})
    second = accelerator.prepare(build("qwen", "frozen"))
    accelerator.save_state(tmp_path)
    assert {path.name for path in tmp_path.glob("*.safetensors")} == {
        "model.safetensors",
        "trained_weights_1.safetensors",
    }
    wanted = second.lm_head.weight.detach().clone()
    second.lm_head.weight.data.zero_()
    accelerator.load_state(tmp_path)
    assert torch.equal(second.lm_head.weight, wanted)


def modes(folder):
    return {path.name: path.stat().st_mode & 0o777 for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("size", "fsdp"), [(1, None), (2, SHARDED)], ids=str)
def test_files_keep_their_modes_and_new_ones_are_no_more_open(ranks, tmp_path, size, fsdp):
    save_then_go_on(tmp_path, LORA)
    for path in tmp_path.iterdir():
        path.chmod(0o400 if path.name == MANIFEST else 0o600)
    ranks(size).run(save_then_go_on, tmp_path, LORA, fsdp)
    assert modes(tmp_path) == dict.fromkeys(modes(tmp_path), 0o600) | {MANIFEST: 0o400}


def test_amending_a_manifest_keeps_its_mode(tmp_path):
    accelerator, model, _ = start({"kind": "qwen", "mode": "full"})
    accelerator.save_state(tmp_path)
    (tmp_path / MANIFEST).chmod(0o600)
    model.save_pretrained(tmp_path)
    assert "trained_weights" in (tmp_path / MANIFEST).read_text() and modes(tmp_path)[MANIFEST] == 0o600


@dataclasses.dataclass
class MakesAFolder:
    """Harmless code that shows whether it ran."""

    path: object

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def load_error(folder, fsdp=None):
    accelerator, *_ = start(LORA, fsdp)
    with pytest.raises(Exception) as caught:
        accelerator.load_state(folder)
    return str(caught.value)


def unlist(folder):
    edit_json(folder / MANIFEST, files={})


@pytest.fixture(scope="module")
def sharded(ranks, tmp_path_factory):
    ranks(2).run(save_then_go_on, folder := tmp_path_factory.mktemp("sharded"), LORA, SHARDED)
    return folder


@pytest.mark.parametrize("fault", ["code", "a name that goes up"])
def test_a_sharded_checkpoints_metadata(ranks, sharded, tmp_path, capsys, fault):
    folder = shutil.copytree(sharded, tmp_path / "checkpoint")
    path, metadata = folder / "pytorch_model_fsdp_0" / ".metadata", MakesAFolder(tmp_path / "ran")
    if fault != "code":
        metadata = pickle.loads(path.read_bytes())
        next(iter(metadata.storage_data.values())).relative_path = "../../elsewhere"
    path.write_bytes(pickle.dumps(metadata))
    unlist(folder)
    for message in (refusal(capsys, folder), *(m for size in (1, 2) for m in ranks(size).run(load_error, folder))):
        assert ("could run code" if fault == "code" else "outside its folder") in message
    assert not (tmp_path / "ran").exists()


def save_code_among_the_settings(folder):
    accelerator, _, optimizer = start(LORA, SHARDED)
    optimizer.param_groups[0]["note"] = MakesAFolder(folder / "ran")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MakesAFolder, "__deepcopy__", lambda self, memo: self, raising=False)
        accelerator.save_state(folder / "checkpoint")
    return load_error(folder / "checkpoint", SHARDED)


def test_a_sharded_checkpoints_other_values(ranks, tmp_path):
    assert all("could run code" in message for message in ranks(2).run(save_code_among_the_settings, tmp_path))
    assert not (tmp_path / "ran").exists()


def load_a_dense_model_through_upstream(folder):
    accelerator, *_ = start(LORA, SHARDED | {"auto_wrap_policy": None})
    model = accelerator.prepare(build("dense"))
    arguments = accelerator.state.fsdp_plugin, accelerator, model, str(folder)
    save_fsdp_model(*arguments)
    load_fsdp_model(*arguments)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (folder / "pytorch_model_fsdp_0" / ".metadata").write_bytes(pickle.dumps(MakesAFolder(folder / "ran")))
    accelerator.wait_for_everyone()
    with pytest.raises(ValueError, match="could run code"):
        load_fsdp_model(*arguments)


def test_a_folder_that_upstream_would_read(ranks, tmp_path):
    ranks(2).run(load_a_dense_model_through_upstream, tmp_path)
    assert not (tmp_path / "ran").exists()


def dense_job_with_kt_off():
    accelerator = make_accelerator(fsdp=SHARDED | {"auto_wrap_policy": None}, kt=False)
    assert accelerator.state.kt_config is None and accelerator.is_fsdp2
    model = build("dense")
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def resume_with_kt_off(folder):
    job = accelerator, model, optimizer = dense_job_with_kt_off()
    train_prepared(*job, range(1))
    optimizer.param_groups[0]["lr"] = np.float64(0.02)  # as a schedule that uses NumPy leaves it
    accelerator.save_state(folder)
    saved = held(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.01
    train_prepared(*job, range(1, 2))
    accelerator.load_state(folder)
    torch.testing.assert_close(held(model, optimizer), saved, rtol=0, atol=0)
    return optimizer.param_groups[0]["lr"]


def test_with_kt_off_an_honest_sharded_checkpoint_resumes(ranks, tmp_path):
    assert ranks(2).run(resume_with_kt_off, tmp_path) == [0.02, 0.02]
    assert not (tmp_path / MANIFEST).exists()


class TextThatMakesAFolder(MakesAFolder, str):
    """torch saves only a few types among an optimizer's settings, but their subclasses too."""


def load_code_with_kt_off(folder, where):
    accelerator, model, optimizer = dense_job_with_kt_off()
    optimizer.param_groups[0]["note"] = TextThatMakesAFolder(folder / "ran") if where == "a value" else ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MakesAFolder, "__deepcopy__", lambda self, memo: self, raising=False)
        accelerator.save_state(folder)
    optimizer.param_groups[0]["note"] = ""
    accelerator.wait_for_everyone()
    if accelerator.is_main_process and where != "a value":
        (folder / where / ".metadata").write_bytes(pickle.dumps(MakesAFolder(folder / "ran")))
    accelerator.wait_for_everyone()
    plugin = accelerator.state.fsdp_plugin
    with pytest.raises(ValueError, match="could run code"):
        accelerator.load_state(folder)
    with pytest.raises(ValueError, match="could run code"):
        load_fsdp_model(plugin, accelerator, model, folder)
        load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)


@pytest.mark.parametrize("where", ["pytorch_model_fsdp_0", "optimizer_0", "a value"])
def test_with_kt_off_a_sharded_checkpoint_runs_no_code(ranks, tmp_path, where):
    ranks(2).run(load_code_with_kt_off, tmp_path, where)
    assert not (tmp_path / "ran").exists()


class Note(str):
    """Harmless, but not among the types that a safe load allows."""


def load_trusted_with_kt_off(folder):
    accelerator, _, optimizer = dense_job_with_kt_off()
    optimizer.param_groups[0]["note"] = Note("saved")
    accelerator.save_state(folder)
    optimizer.param_groups[0]["note"] = ""
    with pytest.raises(ValueError, match="could run code"):
        accelerator.load_state(folder)
    accelerator.load_state(folder, load_kwargs={"weights_only": False})
    return str(optimizer.param_groups[0]["note"])


def test_with_kt_off_a_trusted_sharded_checkpoint_may_hold_any_value(ranks, tmp_path):
    assert ranks(2).run(load_trusted_with_kt_off, tmp_path) == ["saved", "saved"]


def save_as_fsdp1_does(folder):
    """FSDP1 cannot run on CPU, but its `ShardedTensor` can."""
    rank = int(os.environ["RANK"])
    make_accelerator(fsdp=SHARDED)
    shard = sharded_tensor.Shard.from_tensor_and_offsets(torch.full((2, 3), rank + 1.0), [2 * rank, 0], rank)
    state = {
        "weight": sharded_tensor.init_from_local_shards([shard], 4, 3),
        "extra": {"scale": np.float32(2), "blob": io.BytesIO(b"1")},
    }
    dcp.save({"model": state}, storage_writer=dcp.FileSystemWriter(folder))


def test_merge_weights_gives_stocks_file_for_an_honest_folder(ranks, sharded, tmp_path):
    ranks(2).run(save_as_fsdp1_does, tmp_path / "fsdp1")
    for folder in (tmp_path / "fsdp1", sharded / "pytorch_model_fsdp_0", sharded / "optimizer_0"):
        merge_fsdp_weights(folder, tmp_path / "ours", safe_serialization=False)
        inspect.unwrap(merge_fsdp_weights)(folder, tmp_path / "stock", safe_serialization=False)
        assert contents(tmp_path / "ours") == contents(tmp_path / "stock") != {}


@pytest.mark.parametrize("fault", [".metadata", "__0.metadata", "a value", "a name that goes up"])
def test_merge_weights_runs_no_code_and_stays_in_its_folder(tmp_path, fault):
    folder, code = tmp_path / "shards", MakesAFolder(tmp_path / "ran")
    state = {"weight": torch.ones(2), "extra": code if fault == "a value" else 1}
    dcp.save({"model": state}, checkpoint_id=folder, no_dist=True)
    path = folder / ".metadata"
    if fault == "a name that goes up":
        metadata = pickle.loads(path.read_bytes())
        next(iter(metadata.storage_data.values())).relative_path = "../elsewhere"
        path.write_bytes(pickle.dumps(metadata))
    elif fault != "a value":
        path.rename(folder / fault).write_bytes(pickle.dumps(code))
    with pytest.raises((ValueError, dcp.CheckpointException), match=r"could run code|outside its folder"):
        merge_fsdp_weights(folder, tmp_path / "merged", remove_checkpoint_dir=True)
    assert folder.exists() and not (tmp_path / "ran").exists() and not contents(tmp_path / "merged")


class Registered:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_registered_object_runs_code_only_if_the_user_allows_it(tmp_path):
    accelerator, state = make_accelerator(), {"best": np.float32(0.5), "counts": np.arange(2.0), "seen": {1, 2}}
    accelerator.register_for_checkpointing(registered := Registered(state))
    accelerator.save_state(tmp_path / "plain")
    registered.state = MakesAFolder(tmp_path / "ran")
    accelerator.save_state(tmp_path / "code")
    accelerator.load_state(tmp_path / "plain")
    np.testing.assert_equal(registered.state, state)
    with pytest.raises(ValueError, match="could run code"):
        accelerator.load_state(tmp_path / "code")
    assert not (tmp_path / "ran").exists()
    accelerator.load_state(tmp_path / "code", {"weights_only": False})
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("link", [".incoming-files", ".incoming-files/.new", ".incoming-files/.new/notes", "logs"])
def test_an_unfinished_move_follows_no_link(tmp_path, link):
    folder, outside = tmp_path / "checkpoint", tmp_path / "outside"
    accelerator, *_ = start(LORA)
    accelerator.save_state(folder)
    for root in (folder / ".incoming-files", outside):
        (root / ".new" / "logs").mkdir(parents=True)
        (root / ".new" / "logs" / "notes").write_text(root.name)
        (root / ".outdated.json").write_text("[]")
    (outside / "notes").write_text("mine")
    shutil.rmtree(folder / link, ignore_errors=True)
    (folder / link).symlink_to(outside / "notes" if link.endswith("notes") else outside)
    before = contents(outside)
    for call in (accelerator.load_state, accelerator.save_state):
        with pytest.raises(ValueError, match="is a symbolic link"):
            call(folder)
    assert contents(outside) == before


def test_a_draft_is_not_written_through_a_link(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / ".state.unfinished").symlink_to(tmp_path / "outside")
    with pytest.raises(ValueError, match="is a symbolic link"):
        start(LORA)[0].save_state(tmp_path / "state")
    assert not os.listdir(tmp_path / "outside")


@pytest.mark.parametrize("name", ["../other", "/other", "logs/../../other"])
def test_a_manifest_or_an_index_names_nothing_outside(tmp_path, capsys, name):
    save_then_go_on(folder := tmp_path / "checkpoint", LORA)
    edit_json(folder / MANIFEST, files={name: {"bytes": 0, "sha256": ""}})
    assert "outside its folder" in load_error(folder) and "outside its folder" in refusal(capsys, folder)
    unlist(folder)
    (folder / "trained_weights.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    assert "outside its folder" in load_error(folder) and "outside its folder" in refusal(capsys, folder)
