"""`save_state` and `load_state`: what a checkpoint holds, and that a job continues from it."""

import json
import os
import pickletools
import time
import zipfile

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, merge_fsdp_weights
from safetensors.torch import load_file

from accelerate_kt.checkpoint import storage
from accelerate_kt.utils.digest import digest_of, local_parts
from helpers.checkpoints import FULL, SHARDED, resume, save_then_go_on, start
from helpers.epochs import assert_continues, make_loader, stop_workers
from helpers.models import build
from helpers.ranks import heard
from helpers.training import make_accelerator, train_plain, train_prepared

LORA = {"kind": "granite", "mode": "lora", "experts": 5}
MODELS = [
    LORA,
    {"kind": "gpt_oss", "mode": "full", "experts": 2},
    {"kind": "module_list", "mode": "full", "experts": 7, "reachable": 5},  # two never get optimizer state
    {"kind": "module_list", "mode": "lora", "experts": 3},
]


@pytest.mark.sampled
@pytest.mark.parametrize(("size", "fsdp"), [(1, None), (2, FULL), (2, SHARDED)], ids=str)
@pytest.mark.parametrize("options", MODELS, ids=str)
def test_resume_is_exact_and_fits_other_rank_counts(ranks, tmp_path, options, size, fsdp):
    expected = ranks(size).run(save_then_go_on, tmp_path, options, fsdp)[0]
    resumed = ranks(size).run(resume, tmp_path, options, fsdp)[0]
    assert resumed.losses == expected.losses
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)

    for other in (1, 3) if size == 2 else (2,):  # each set to the other layout
        resumed = ranks(other).run(resume, tmp_path, options, FULL if fsdp is SHARDED else SHARDED)[0]
        torch.testing.assert_close(resumed.weights, expected.weights, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("options", "fsdp"), [(LORA, SHARDED), (MODELS[1], FULL), (MODELS[2], FULL)], ids=str)
def test_a_checkpoint_of_three_ranks(ranks, tmp_path, options, fsdp):
    expected = ranks(3).run(save_then_go_on, tmp_path, options, fsdp)[0].weights
    torch.testing.assert_close(ranks(3).run(resume, tmp_path, options, fsdp)[0].weights, expected, rtol=0, atol=0)
    for size in (1, 2):
        resumed = ranks(size).run(resume, tmp_path, options, fsdp)[0]
        torch.testing.assert_close(resumed.weights, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("copied", "policy"),
    [(["lm_head"], "transformer_based_wrap"), (["embed_tokens"], "transformer_based_wrap"), (["lm_head"], None)],
)
def test_modules_to_save_on_tied_embeddings(ranks, tmp_path, copied, policy):
    options, fsdp = LORA | {"modules_to_save": copied}, FULL | {"auto_wrap_policy": policy}
    expected = train_plain(build(**options)).weights
    for job, size in ((save_then_go_on, 2), (resume, 1)):
        weights = ranks(size).run(job, tmp_path, options, fsdp)[0].weights
        torch.testing.assert_close(weights, dict(expected), rtol=1e-4, atol=2e-5)


def saved_weights(folder, fsdp, is_whole):
    if fsdp is None:
        return load_file(folder / ("model.safetensors" if is_whole else "trained_weights.safetensors"))
    if fsdp is SHARDED:
        merge_fsdp_weights(folder / "pytorch_model_fsdp_0", folder, safe_serialization=False)
    return torch.load(folder / ("pytorch_model.bin" if fsdp is SHARDED else "pytorch_model_fsdp.bin"))


def pickled_names(folder):
    """Every string in every pickle, among them the modules that it would import."""
    pickles = [path.read_bytes() for path in folder.rglob(".metadata")]
    for path in (*folder.glob("*.bin"), *folder.glob("*.pkl")):
        with zipfile.ZipFile(path) as archive:
            pickles += [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    return {argument for data in pickles for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}


@pytest.mark.sampled
@pytest.mark.parametrize(("size", "fsdp"), [(1, None), (2, FULL), (2, SHARDED)], ids=str)
@pytest.mark.parametrize(("kind", "mode"), [("qwen", "full"), ("qwen", "lora"), ("module_list", "lora")])
def test_it_has_stock_names_no_frozen_experts_and_no_code_of_ours(ranks, tmp_path, kind, mode, size, fsdp):
    options = {"kind": kind, "mode": mode, "experts": 5}
    ranks(size).run(save_then_go_on, tmp_path, options, fsdp)
    assert not [name for name in pickled_names(tmp_path) if name.startswith("accelerate_kt")]
    assert json.loads((tmp_path / "kt_checkpoint.json").read_text())["format_version"] == 1

    weights = train_plain(build(**options), steps=1).weights
    kept = {
        name: value for name, value in weights.items() if mode == "full" or ".experts." not in name or "lora" in name
    }
    torch.testing.assert_close(saved_weights(tmp_path, fsdp, mode == "full"), kept, rtol=1e-4, atol=2e-5)


def test_it_loads_with_kt_off(ranks, tmp_path):
    expected = ranks(2).run(save_then_go_on, tmp_path, LORA, SHARDED)[0]
    torch.testing.assert_close(resume(tmp_path, LORA, kt=False).weights, expected.weights, rtol=1e-4, atol=2e-5)


def freeze_after_training(folder, is_resuming):
    accelerator, model, optimizer = start({"kind": "grouped"})
    if is_resuming:
        accelerator.load_state(folder)
    else:
        train_prepared(accelerator, model, optimizer, range(1))
        model.layers[0].experts.requires_grad_(False)
        accelerator.save_state(folder)
    return accelerator.get_state_dict(model)


@pytest.mark.parametrize("size", [1, 2])
def test_experts_that_changed_before_they_were_frozen_are_saved(ranks, tmp_path, size):
    saved, loaded = (ranks(size).run(freeze_after_training, tmp_path, is_resuming)[0] for is_resuming in (False, True))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_a_digest_tells_weights_apart_but_not_their_types(seed):
    torch.manual_seed(seed)
    weight = torch.randn(torch.randint(1, 60, (seed % 4,)).tolist())
    same = (weight, weight.bfloat16(), weight.mT.contiguous().mT if weight.ndim > 1 else weight.double())
    (digest,) = {digest_of([local_parts(each)]) for each in same}
    others = [weight * 1.02, *([weight.flip(0)] if weight.ndim and len(weight) > 1 else [])]
    assert digest not in {digest_of([local_parts(each)]) for each in others}


@pytest.mark.parametrize(
    ("data", "size"),
    [
        ("shuffled", 1),
        ("shuffled", 2),
        ("seedable", 1),
        ("seedable", 2),
        ("stream", 2),
        ("own sampler", 1),
        ("own sampler", 2),
        ("persistent", 1),
    ],
)
def test_data_schedule_and_random_state_continue(ranks, tmp_path, data, size):
    assert_continues(ranks(size), tmp_path, data)


def orders_with_persistent_workers(kt, folder=None):
    torch.manual_seed(0)
    accelerator = make_accelerator() if kt else Accelerator(cpu=True)
    loader = accelerator.prepare(make_loader("persistent", torch.arange(8), 8))
    if folder:
        accelerator.save_state(folder)
        list(loader)
        accelerator.load_state(folder)
    orders = [ids.tolist() for _ in range(2) for ids in loader]
    stop_workers(accelerator)
    return orders


def test_persistent_workers_give_upstreams_order_also_after_going_back(ranks, tmp_path):
    expected = ranks(1).run(orders_with_persistent_workers, False)
    assert ranks(1).run(orders_with_persistent_workers, True, tmp_path) == expected


def automatic(folder, total_limit=None):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=total_limit)
    return start({"kind": "grouped", "mode": "lora"}, project_config=project)


def save_three_and_resume(folder):
    accelerator, *_ = automatic(folder, total_limit=2)
    paths = [accelerator.save_state().name for _ in range(3)]
    if accelerator.is_main_process:
        (folder / "checkpoints" / "checkpoint_9").mkdir()  # as an earlier release leaves it when it is killed
        (folder / "checkpoints" / "notes.txt").touch()
    accelerator, *_ = automatic(folder, total_limit=2)
    with pytest.raises(Exception, match="checkpoint_2 already exists"):
        accelerator.project_configuration.iteration = 2
        accelerator.save_state()
    with heard() as said:
        accelerator.load_state()
    return [*paths, accelerator.save_state().name], said


@pytest.mark.parametrize("size", [1, 2])
def test_automatic_names_go_on_after_a_resume(ranks, tmp_path, size):
    paths, (said,) = ranks(size).run(save_three_and_resume, tmp_path)[0]
    assert paths == [f"checkpoint_{number}" for number in (0, 1, 2, 10)]
    assert "checkpoint_9: that checkpoint was never finished. checkpoint_2 is the latest" in said
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [
        "checkpoint_10",
        "checkpoint_2",
        "checkpoint_9",
        "notes.txt",
    ]


def test_saving_over_a_folder_keeps_its_other_files(ranks, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "run.txt").write_text("kept")
    ranks(2).run(save_then_go_on, tmp_path, LORA, SHARDED)
    save_then_go_on(tmp_path, LORA)
    names = {"logs", "kt_checkpoint.json", "trained_weights.safetensors", "optimizer.bin", "random_states_0.pkl"}
    assert set(os.listdir(tmp_path)) == names
    assert (tmp_path / "logs" / "run.txt").read_text() == "kept"


def test_hooks_can_store_the_model_themselves(tmp_path):
    accelerator, model, optimizer = start(LORA)

    def save(models, weights, folder):
        models[0].save_pretrained(folder)
        weights.pop()

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(lambda models, folder: models.pop().load_adapter(folder, "default", True))
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(tmp_path)
    expected = train_prepared(accelerator, model, optimizer, range(1, 3))
    accelerator.load_state(tmp_path)
    assert train_prepared(accelerator, model, optimizer, range(1, 3)).losses == expected.losses
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]


def test_what_a_hook_writes_beside_the_folder_is_kept(tmp_path):
    accelerator, *_ = start(LORA)
    accelerator.register_save_state_pre_hook(lambda models, _, folder: models[0].save_pretrained(f"{folder}-adapter"))
    for _ in range(2):
        accelerator.save_state(tmp_path / "state")
        accelerator.load_state(tmp_path / "state")
        assert (tmp_path / "state-adapter" / "adapter_model.safetensors").exists()


def test_save_model_into_the_same_folder(tmp_path):
    accelerator, model, _ = start(LORA)
    accelerator.save_state(tmp_path)
    size = (tmp_path / "trained_weights.safetensors").stat().st_size
    accelerator.save_model(model, tmp_path)
    accelerator.load_state(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size > size


def test_save_pretrained_into_the_same_folder(tmp_path):
    job = accelerator, model, _ = start({"kind": "qwen", "mode": "full"})
    train_prepared(*job, range(1))
    accelerator.save_state(tmp_path)
    expected = train_prepared(*job, range(1, 3))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    accelerator.load_state(tmp_path)
    assert train_prepared(*job, range(1, 3)).losses == expected.losses


def save_at_once_into_a_folder_of_rank_0(folder):
    accelerator, *_ = start(LORA, FULL)
    if accelerator.is_main_process:
        time.sleep(0.3)
        folder.mkdir()
    accelerator.save_state(folder)


def test_rank_0_makes_the_folder_late_and_the_optimizer_has_no_state_yet(ranks, tmp_path):
    ranks(2).run(save_at_once_into_a_folder_of_rank_0, tmp_path / "state")
    assert (tmp_path / "state" / "random_states_1.pkl").exists()
    job = start(LORA)
    train_prepared(*job, range(1))
    job[0].load_state(tmp_path / "state")
    assert not job[2].state


def on_own_disk(function, folder, *arguments):
    return function(folder / f"machine-{os.environ['RANK']}" / "state", *arguments)


def test_machines_without_a_common_disk(ranks, tmp_path):
    expected = ranks(2).run(on_own_disk, save_then_go_on, tmp_path, LORA, FULL)[0]
    assert sorted(os.listdir(tmp_path / "machine-1" / "state")) == ["kt_checkpoint.json", "random_states_1.pkl"]
    assert ranks(2).run(on_own_disk, resume, tmp_path, LORA, FULL)[0].losses == expected.losses


def resume_in_small_pieces(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "_MAPPED_BYTES", 5000)
        return resume(*arguments)


def test_a_large_file_is_read_in_pieces(ranks, tmp_path):
    expected = ranks(2).run(save_then_go_on, tmp_path, MODELS[1], FULL)[0]
    assert ranks(2).run(resume_in_small_pieces, tmp_path, MODELS[1], FULL)[0].losses == expected.losses
