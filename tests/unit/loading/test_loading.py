"""Loading experts lazily and in each format, against a plain model that holds the same weights."""

import copy
import functools
import io
import os
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import PeftModel, prepare_model_for_kbit_training
from safetensors.torch import load_file, save_file
from tqdm import tqdm
from trl import SFTConfig, SFTTrainer
from trl.models.activation_offloading import OffloadActivations

import accelerate_kt
from accelerate_kt.loading.experts import FileSource, _LazySlice
from accelerate_kt.moe.ops import autograd
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights import memory_check, storage
from accelerate_kt.moe.weights.storage import on_disk_storage
from accelerate_kt.utils import log
from helpers.commands import launch
from helpers.exports import export, refusal
from helpers.loading import (
    for_mode,
    launched,
    load,
    load_and_prepare,
    load_and_train,
    plain_model,
    rounded_to,
    save_checkpoint,
)
from helpers.models import build, lora_config
from helpers.ranks import heard
from helpers.tokenizer import tiny_tokenizer
from helpers.trainer import ROWS
from helpers.training import assert_matches, batch, make_accelerator, make_optimizer, train_plain, train_prepared

ours = functools.partial(accelerate_kt.from_pretrained, dtype=torch.float32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(kind="qwen", method=None, **options):
        return save_checkpoint(tmp_path_factory.mktemp("checkpoint"), kind, method, **options)

    return saved


def logits(model):
    with torch.no_grad():
        return model(input_ids=batch(0)).logits


CASES = [  # family, the checkpoint's format, the user's, what is then held, ranks
    ("qwen", None, None, "bf16", 2),
    ("granite", None, "int8", "int8", 1),
    ("gpt_oss", None, "int4", "int4", 2),
    ("granite", None, "nl4", "nl4", 2),
    ("qwen", "fp8", None, "fp8", 3),
    ("qwen", "fp8", "int4", "int4", 1),
    ("qwen", "fp8", "bf16", "bf16", 1),
    ("qwen", "int4", "INT4", "int4", 2),
    ("gpt_oss", "mxfp4", None, "mxfp4", 2),
    ("gpt_oss", "mxfp4", "mxfp4", "mxfp4", 1),
]


@pytest.mark.parametrize(("kind", "method", "format", "held", "size"), CASES)
def test_lora_matches_a_plain_model(ranks, checkpoint, kind, method, format, held, size):
    folder = checkpoint(kind, method)
    expected = train_plain(for_mode(plain_model(folder, None if held == method else format), kind, "lora"))
    records, summaries = zip(*ranks(size).run(load_and_train, folder, kind, "lora", format), strict=True)
    assert_matches(records, expected, tolerance=5e-5)
    assert {summary.weight_format for summary in summaries} == {held}


@pytest.mark.parametrize(("size", "method", "format"), [(1, None, "bf16"), (2, None, None), (1, "fp8", None)])
def test_full_fine_tuning_reads_fp32_masters(ranks, checkpoint, size, method, format):
    folder = checkpoint("qwen", method)
    expected = train_plain(plain_model(folder))
    assert_matches([r for r, _ in ranks(size).run(load_and_train, folder, "qwen", "full", format)], expected, 5e-5)


@pytest.mark.parametrize(("size", "method", "format"), [(1, "fp8", None), (1, None, "int4"), (2, "int4", "int8")])
def test_our_from_pretrained(ranks, checkpoint, size, method, format):
    folder = checkpoint("qwen", method)
    expected = train_plain(for_mode(plain_model(folder, format), "qwen", "lora"))
    assert_matches(
        [r for r, _ in ranks(size).run(load_and_train, folder, "qwen", "lora", format, ours)], expected, 5e-5
    )


def test_our_from_pretrained_runs_at_once_and_needs_no_launcher(checkpoint):
    folder = checkpoint("gpt_oss", "mxfp4")
    model = ours(folder)
    summary = accelerate_kt.describe(model)
    assert summary.weight_format == "mxfp4"
    assert summary.host_bytes == 2 * 5 * (3 * 64 * 32 * 17 // 32 + 4 * (64 + 64))
    torch.testing.assert_close(logits(model), logits(plain_model(folder)), atol=1e-5, rtol=1e-4)
    assert not accelerate_kt.describe(load(checkpoint())).expert_layers  # stock loading is as it was
    assert not any(map(on_disk_storage, load(checkpoint()).parameters()))


def in_memory(kind, format, mode):
    launched(format)
    accelerator = make_accelerator()
    model = build(kind, mode, experts=3, seed=accelerator.process_index)
    return train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


@pytest.mark.parametrize(
    ("kind", "format", "mode", "size"),
    [("module_list", "int4", "lora", 2), ("module_list", "bf16", "frozen", 1), ("transposed", "int8", "frozen", 4)],
)
def test_a_model_built_in_memory_takes_the_format_too(ranks, kind, format, mode, size):
    expected = train_plain(rounded_to(build(kind, mode, experts=3), format))
    assert_matches(ranks(size).run(in_memory, kind, format, mode), expected, 5e-5)


def experts_read(folder):
    read, original = [], FileSource.read
    FileSource.read = lambda self, expert: read.append(expert) or original(self, expert)
    try:
        load_and_prepare(folder, "qwen")
    finally:
        FileSource.read = original
    return read


def test_each_rank_reads_only_its_own_experts(ranks, checkpoint):
    assert ranks(2).run(experts_read, checkpoint()) == [[0, 1, 2] * 4, [3, 4] * 4]


def from_own_checkpoint(folders):
    return load_and_train(folders[torch.distributed.get_rank()], "qwen")[0]


def test_ranks_with_different_checkpoints_all_get_rank_0s(ranks, checkpoint):
    expected = train_plain(for_mode(plain_model(checkpoint()), "qwen", "lora"))
    assert_matches(ranks(2).run(from_own_checkpoint, [checkpoint(), checkpoint(seed=1)]), expected, 5e-5)


def experts_from_own_copy(folders):
    with heard() as said:
        _, model, _ = load_and_prepare(folders[torch.distributed.get_rank()], "qwen", "frozen")
    weights = {name: p for name, p in model.named_parameters() if ".experts." in name}
    compact = [bool(storage.compact_storage(weight)) for weight in weights.values()]
    return {name: p.full_tensor() for name, p in weights.items()}, compact, sum("differs" in line for line in said)


@pytest.mark.parametrize(("method", "differs"), [(None, False), (None, True), ("fp8", True)])
def test_a_copy_that_differs_in_one_value_gets_rank_0s(ranks, checkpoint, tmp_path, method, differs):
    folder, name = checkpoint("qwen", method), "model.layers.1.mlp.experts.4.down_proj.weight"
    for file in shutil.copytree(folder, tmp_path / "copy").glob("*.safetensors"):
        if differs and name in (tensors := {key: value.clone() for key, value in load_file(file).items()}):
            tensors[name].view(torch.uint8)[17, 5] ^= 1
            save_file(tensors, file)
    weights, compact, warnings = ranks(2).run(experts_from_own_copy, [folder, tmp_path / "copy"])[0]
    torch.testing.assert_close(weights, {key: plain_model(folder).state_dict()[key] for key in weights}, rtol=0, atol=0)
    assert (compact, warnings) == ([True, True, True, not differs], differs)


def run_on_one_rank_first(folder, mode, format, rank):
    def loader(folder):
        model = load(folder)
        if torch.distributed.get_rank() == rank:
            logits(model)
        return model

    return load_and_train(folder, "qwen", mode, format, loader)[0]


@pytest.mark.parametrize(("mode", "format", "rank"), [("full", None, 0), ("lora", None, 1), ("lora", "int4", 0)])
def test_one_rank_may_run_the_model_before_prepare(ranks, checkpoint, mode, format, rank):
    expected = train_plain(for_mode(plain_model(checkpoint(), format), "qwen", mode))
    assert_matches(ranks(2).run(run_on_one_rank_first, checkpoint(), mode, format, rank), expected, 5e-5)


def test_a_model_that_is_never_prepared_merges_and_saves_as_stock(checkpoint, tmp_path):
    adapted = for_mode(plain_model(checkpoint()), "qwen", "lora")
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "stock")
    shutil.copytree(checkpoint(), tmp_path / "base")
    launched("int4")
    model = PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    shutil.rmtree(tmp_path / "base")
    model = copy.deepcopy(model).to("cpu", torch.float32)
    assert sum(bool(on_disk_storage(parameter)) for parameter in model.parameters()) == 4
    model.merge_and_unload().save_pretrained(tmp_path / "ours")
    saved = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "stock")]
    assert saved[0] == saved[1]


def test_trls_activation_offloading_leaves_experts_on_disk(checkpoint):
    launched()
    model = load(checkpoint())
    OffloadActivations.update_model_params(offloading := SimpleNamespace(), model)  # a real one needs a GPU
    assert len(offloading.param_storages) == len(list(model.parameters()))
    assert sum(bool(on_disk_storage(parameter)) for parameter in model.parameters()) == 4


def test_preparing_for_kbit_training_leaves_experts_on_disk(checkpoint):
    expected = logits(plain_model(checkpoint()))
    launched()
    model = prepare_model_for_kbit_training(load(checkpoint(), dtype=torch.bfloat16))
    assert [parameter.dtype for parameter in model.parameters() if on_disk_storage(parameter)] == [torch.float32] * 4
    torch.testing.assert_close(logits(model), expected, atol=1e-5, rtol=1e-4)


def test_changes_before_prepare_are_kept(checkpoint):
    def changed(model):
        first, second = (layer.mlp.experts for layer in model.model.layers)
        first.down_proj.data.mul_(1.001)
        first.gate_up_proj.data = first.gate_up_proj.data * 1.001
        torch.nn.init.constant_(second.down_proj, 0.0101)
        return model.half().float()

    expected = logits(changed(plain_model(checkpoint())))
    _, model, _ = load_and_prepare(checkpoint(), "qwen", "frozen", loader=lambda folder: changed(load(folder)))
    torch.testing.assert_close(logits(model), expected, atol=2e-6, rtol=1e-5)


def merge_after_prepare(folder, format):
    accelerator, model, _ = load_and_prepare(folder, "qwen", "lora", format, fsdp={"auto_wrap_policy": "no_wrap"})
    for module in model.modules():
        if getattr(module, "parameter_name", "").endswith("_proj"):
            module.merge()
    return {name: value for name, value in accelerator.get_state_dict(model).items() if name.endswith("_proj")}


@pytest.mark.parametrize(("size", "format"), [(1, None), (1, "int4"), (2, None), (2, "int8")])
def test_a_merge_upcasts_the_experts_first(ranks, checkpoint, size, format):
    plain = for_mode(plain_model(checkpoint(), format), "qwen", "lora")
    plain.merge_adapter()
    merged = ranks(size).run(merge_after_prepare, checkpoint(), format)[0]
    assert len(merged) == 4
    torch.testing.assert_close(merged, {name: plain.state_dict()[name] for name in merged})


def test_experts_that_are_unfrozen_later_train_in_the_type_that_was_asked_for(checkpoint):
    expected = train_plain(plain_model(checkpoint()))
    accelerator, model, _ = load_and_prepare(checkpoint(), "qwen", "frozen")
    optimizer = accelerator.prepare(make_optimizer(model.requires_grad_()))
    assert_matches([train_prepared(accelerator, model, optimizer)], expected, 5e-5)


def test_evaluating_keeps_masters_and_freezing_them_keeps_them_in_checkpoints(checkpoint, tmp_path):
    accelerator, model, optimizer = load_and_prepare(checkpoint(), "qwen", "full", "bf16")
    train_prepared(accelerator, model, optimizer, range(1))
    assert accelerate_kt.describe(accelerator.prepare_model(model, evaluation_mode=True)).weight_format == "fp32"
    trained = accelerator.prepare_model(for_mode(model, "qwen", "frozen")).model.layers[0].mlp.experts.down_proj
    accelerator.save_state(tmp_path)
    accelerator, model, _ = load_and_prepare(checkpoint(), "qwen", "full")
    accelerator.load_state(tmp_path)
    assert torch.equal(model.model.layers[0].mlp.experts.down_proj, trained.float())


def after_a_forward_pass(folder):
    logits(model := load(folder))
    return model


@pytest.mark.parametrize("loader", [ours, after_a_forward_pass])
def test_experts_that_are_kept_in_bf16_behave_as_the_fp32_that_was_asked_for(checkpoint, loader):
    def used(model):
        first, second = (layer.mlp.experts for layer in model.model.layers)
        first.down_proj.data[0].zero_()
        second.load_state_dict({"down_proj": second.down_proj.detach() + 1e-4}, strict=False)
        return for_mode(model, "qwen", "lora").merge_and_unload().state_dict()

    expected = used(plain_model(checkpoint()))
    launched()
    model = loader(checkpoint())
    assert sum(parameter.detach().norm() for parameter in model.parameters()) > 0
    assert accelerate_kt.describe(model).weight_format == "bf16"
    torch.testing.assert_close(used(model), expected, rtol=0, atol=0)


def load_nearby_weights(folder, format):
    accelerator, model, _ = load_and_prepare(folder, "qwen", "frozen", format)
    name, before = "model.layers.0.mlp.experts.down_proj", accelerator.get_state_dict(model)
    model.load_state_dict({name: model.state_dict()[name].float() + 1e-4}, strict=False)
    after = accelerator.get_state_dict(model)
    return after[name] - before[name] if before else None


@pytest.mark.parametrize("format", [None, "int8"])
def test_loading_into_split_experts_does_not_round(ranks, checkpoint, format):
    assert (ranks(2).run(load_nearby_weights, checkpoint(), format)[0] - 1e-4).abs().max() < 1e-6


def test_quantized_experts_can_be_saved_and_put_back(checkpoint, tmp_path):
    launched("int4")
    experts = ours(checkpoint()).requires_grad_(False).model.layers[0].mlp.experts
    values = experts.down_proj.clone()
    save_file(experts.state_dict(), tmp_path / "saved")
    assert torch.equal(load_file(tmp_path / "saved")["down_proj"], values)
    backup, experts.down_proj.data = experts.down_proj.data, torch.zeros_like(values)
    experts.down_proj.data = backup
    assert torch.equal(experts.down_proj, values)


def test_a_quantized_checkpoint_that_has_run_can_still_train_in_full(checkpoint):
    expected = train_plain(plain_model(folder := checkpoint("qwen", "fp8")))
    assert_matches([load_and_train(folder, "qwen", "full", None, after_a_forward_pass)[0]], expected, 5e-5)


@pytest.mark.parametrize("loader", [ours, after_a_forward_pass])
def test_masters_are_read_again_if_they_were_rounded(checkpoint, loader):
    expected = train_plain(plain_model(folder := checkpoint(dtype=torch.float32)))
    assert_matches([load_and_train(folder, "qwen", "full", "bf16", loader)[0]], expected, 5e-5)


@pytest.mark.parametrize(("first", "then"), [("int4", "bf16"), ("int4", "int8"), ("bf16", "int4")])
def test_a_later_format_is_made_from_the_checkpoint(checkpoint, first, then):
    def loader(folder):
        model = ours(folder)
        launched(then)
        return model

    expected = train_plain(for_mode(plain_model(folder := checkpoint(dtype=torch.float32), then), "qwen", "lora"))
    assert_matches([load_and_train(folder, "qwen", "lora", first, loader)[0]], expected, 5e-5)


def refuse_with_kt_off(folder, is_sharded):
    accelerator = make_accelerator(kt=False) if is_sharded else Accelerator(cpu=True)
    with pytest.raises(ValueError, match="Launch it with `--use_kt`"):
        accelerator.prepare(ours(folder))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_several_ranks_refuse_host_experts_with_kt_off(ranks, checkpoint, is_sharded):
    ranks(2).run(refuse_with_kt_off, checkpoint(), is_sharded)


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_one_process_trains_host_experts_with_kt_off(checkpoint, mode):
    expected = train_plain(for_mode(plain_model(checkpoint()), "qwen", mode))
    accelerator, model = make_accelerator(kt=False), for_mode(ours(checkpoint()), "qwen", mode)
    assert_matches([train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))], expected, 5e-5)


def test_adapters_on_a_model_that_is_never_prepared_leave_its_format(checkpoint):
    expected = train_plain(for_mode(plain_model(folder := checkpoint("qwen", "fp8")), "qwen", "lora"))
    logits(model := ours(folder))
    assert_matches([train_plain(for_mode(model, "qwen", "lora"))], expected, 5e-5)
    assert accelerate_kt.describe(model).weight_format == "fp8"


def test_whatever_takes_more_memory_than_was_asked_for_says_so(checkpoint):
    storage._say_that_weights_are_read_whole.cache_clear()
    with heard() as said:
        load_and_prepare(checkpoint(), "qwen", "lora", "fp8")
        load(checkpoint()).model.layers[0].mlp.experts.down_proj.norm()
        os.environ["ACCELERATE_KT_EXPERT_MODULES"] = "nothing"
        AcceleratorState._reset_state(True)
        load(checkpoint("qwen", "fp8"))
    for words in ("fp8, which converts nothing", "is read whole", "fp8 is dequantized"):
        assert sum(words in line for line in said) == 1


@pytest.mark.parametrize(
    ("method", "mode", "format", "times"),
    [("fp8", "full", None, 1), ("fp8", "full", "bf16", 0), ("fp8", "lora", None, 0), (None, "full", None, 0)],
)
def test_quantized_experts_that_are_dequantized_unasked_say_so(checkpoint, announced, method, mode, format, times):
    load_and_prepare(checkpoint("qwen", method), "qwen", mode, format)
    assert (
        sum("are fp8 and have `requires_grad`, so they are dequantized to fp32" in said for said in announced())
        == times
    )


def shown_while_loading(folder):
    screen = io.StringIO()
    with pytest.MonkeyPatch.context() as patch:  # a tiny model is loaded before a bar would appear
        patch.setattr(log, "tqdm", lambda **options: tqdm(**options | {"delay": 0, "file": screen}))
        load_and_prepare(folder, "qwen")
    return re.findall(r"Loading experts: 100%.*\| (\d+/\d+)", screen.getvalue())[-1:]


@pytest.mark.parametrize(("size", "shown"), [(1, [["20/20"]]), (2, [["12/12"], []])])
def test_one_bar_on_a_machine_counts_its_ranks_matrices(ranks, checkpoint, size, shown):
    assert ranks(size).run(shown_while_loading, checkpoint()) == shown


def rows_received(folder):
    _, model, _ = load_and_prepare(folder, "qwen", "frozen")
    sizes, schedule = [], autograd.schedule
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autograd, "schedule", lambda ids, *rest: sizes.append(len(ids)) or schedule(ids, *rest))
        topk_ids = torch.tensor([[0, 1, 2], [0, 1, 2], [0, 3, 4]])
        hosted_layers(model)[0].forward(torch.ones(3, 64), topk_ids, torch.ones(3, 3))
    return sizes


def test_a_token_goes_once_to_each_rank_that_needs_it(ranks, checkpoint):
    assert ranks(2).run(rows_received, checkpoint()) == [[6], [2]]


def test_an_expert_of_another_shape_is_refused(checkpoint, tmp_path):
    folder, name = shutil.copytree(checkpoint(), tmp_path / "copy"), "model.layers.0.mlp.experts.3.down_proj.weight"
    for file in folder.glob("*.safetensors"):
        tensors = {key: value.repeat(1, 2) if key == name else value.clone() for key, value in load_file(file).items()}
        save_file(tensors, file)
    launched()
    with pytest.raises(RuntimeError, match="conversion"):
        load(folder)


def refuse_other_format(folder):
    with pytest.raises(RuntimeError, match="Ranks disagree on `kt_expert_weight_format`"):
        load_and_prepare(folder, "qwen", "lora", ["int4", None][torch.distributed.get_rank()])


def test_ranks_must_agree_on_the_format(ranks, checkpoint):
    ranks(2).run(refuse_other_format, checkpoint())


def refuse_full(folder, format, loader):
    with pytest.raises(ValueError, match=r"stored as (int4|fp8), which cannot be trained.*set .* to bf16"):
        load_and_prepare(folder, "qwen", "full", format, loader)


@pytest.mark.parametrize(
    ("size", "method", "format", "loader"), [(2, None, "int4", load), (1, "fp8", None, ours), (2, "fp8", None, ours)]
)
def test_full_fine_tuning_of_a_quantized_format_is_refused(ranks, checkpoint, size, method, format, loader):
    ranks(size).run(refuse_full, checkpoint("qwen", method), format, loader)


def test_unfreezing_quantized_experts_is_refused(checkpoint):
    _, model, _ = load_and_prepare(checkpoint(), "qwen", "frozen", "int8")
    with pytest.raises(ValueError, match="stored as int8, which cannot be trained"):
        model.requires_grad_()(input_ids=batch(0))


def test_an_unknown_format_is_refused_before_loading(checkpoint):
    launched("int3")
    with pytest.raises(
        ValueError, match="`kt_expert_weight_format` is 'int3', but must be one of bf16, int8, int4, nl4"
    ):
        load(checkpoint())


def test_a_job_that_cannot_fit_is_told_before_its_experts_are_read(checkpoint, monkeypatch):
    monkeypatch.setattr(memory_check, "host_memory", lambda with_swap: 200_000)
    load_and_prepare(checkpoint(), "qwen", "lora")
    monkeypatch.delattr(FileSource, "read")
    with pytest.raises(MemoryError, match=r"were not loaded.*accelerate-kt estimate"):
        load_and_prepare(checkpoint(), "qwen", "full")


@pytest.mark.parametrize(("format", "fits"), [(None, False), ("int4", True)])
def test_a_model_that_cannot_fit_is_told_before_anything_is_read(checkpoint, monkeypatch, format, fits):
    sizes = {name: p.numel() for name, p in plain_model(checkpoint()).named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = 0 if torch.accelerator.is_available() else 4 * (sum(sizes.values()) - experts)
    monkeypatch.setattr(memory_check, "host_memory", lambda with_swap: dense + experts)
    monkeypatch.setattr(_LazySlice, "__getitem__", lambda *_: 1 / 0)
    launched(format)
    with heard() as said, pytest.raises(ZeroDivisionError):
        load(checkpoint())
    assert ["Even frozen" in line and "accelerate-kt estimate" in line for line in said] == [True] * (not fits)


def test_a_job_whose_optimizer_will_not_fit_is_warned(checkpoint, monkeypatch):
    experts = sum(p.numel() for name, p in plain_model(checkpoint()).named_parameters() if ".experts." in name)
    monkeypatch.setattr(memory_check, "host_memory", lambda with_swap: 15 * experts)
    with heard() as said:
        load_and_prepare(checkpoint(), "qwen", "full")
    assert sum("With AdamW" in line for line in said) == 1


def test_an_automatic_device_map_offloads_nothing(checkpoint):
    expected = train_plain(for_mode(plain_model(checkpoint()), "qwen", "lora"))
    loader = functools.partial(load, device_map="auto", max_memory={"cpu": "100KB"})
    record, summary = load_and_train(checkpoint(), "qwen", "lora", None, loader)
    assert_matches([record], expected, 5e-5)
    assert summary.weight_format == "bf16"


def refuse_damaged(folder, message):
    launched()
    with pytest.raises(OSError, match=message):
        load(folder)


@pytest.mark.parametrize("damage", ["missing", "cut short", "lacks"])
def test_a_bad_shard_is_named_on_every_rank(ranks, checkpoint, tmp_path, damage):
    folder = shutil.copytree(checkpoint(), tmp_path / "copy")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    if damage == "missing":
        second.unlink()
    else:
        second.write_bytes(first.read_bytes() if damage == "lacks" else second.read_bytes()[:-10])
    ranks(2).run(refuse_damaged, folder, f"{second.name} (is )?{damage}")


def resume(folder, state, format, later_format, state_dict_type):
    fsdp = {"state_dict_type": state_dict_type}
    accelerator, model, optimizer = load_and_prepare(folder, "qwen", "lora", format, fsdp=fsdp)
    train_prepared(accelerator, model, optimizer, range(1))
    accelerator.save_state(state)
    losses = train_prepared(accelerator, model, optimizer, range(1, 3)).losses
    accelerator.free_memory()
    accelerator, model, optimizer = load_and_prepare(folder, "qwen", "lora", later_format, fsdp=fsdp)
    with heard() as said:
        accelerator.load_state(state)
    return losses, train_prepared(accelerator, model, optimizer, range(1, 3)).losses, said


@pytest.mark.parametrize(
    ("size", "method", "format", "layout"),
    [(1, "fp8", None, ""), (2, None, "int4", "FULL_STATE_DICT"), (2, "int4", None, "SHARDED_STATE_DICT")],
)
def test_resumes_exactly_and_exports_onto_its_base(ranks, checkpoint, tmp_path, capsys, size, method, format, layout):
    folder = checkpoint("qwen", method)
    for before, after, said in ranks(size).run(resume, folder, tmp_path / "state", format, format, layout):
        assert (before, said) == (after, [])
    export(tmp_path / "state", tmp_path / "merged", "--to", "merged")
    assert "another base" in refusal(capsys, tmp_path / "state", "--base", checkpoint("qwen", method, seed=1))


def test_a_resume_in_another_format_says_so(checkpoint, tmp_path):
    before, after, (said,) = resume(checkpoint(), tmp_path, "int8", "int4", "")
    assert "stored as int8, and these are int4" in said
    assert before != after


def save_whole(folder, target):
    accelerator, model, _ = load_and_prepare(folder, "qwen", "frozen")
    model.save_pretrained(target)
    accelerator.wait_for_everyone()


@pytest.mark.parametrize("size", [1, 2])
def test_a_whole_model_is_saved_dequantized(ranks, checkpoint, tmp_path, size):
    ranks(size).run(save_whole, checkpoint("qwen", "fp8"), tmp_path)
    assert not any("quantization" in file.read_text() for file in tmp_path.glob("*config.json"))
    torch.testing.assert_close(load(tmp_path).state_dict(), plain_model(checkpoint("qwen", "fp8")).state_dict())


@pytest.mark.parametrize(("kind", "method"), [("qwen", "fp8"), ("gpt_oss", "mxfp4"), ("granite", None)])
def test_trl_given_a_name_keeps_experts_as_stored(checkpoint, tmp_path, kind, method):
    def fit(folder):
        config = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=2, logging_steps=1, report_to=[])
        transformers.set_seed(0)
        data = {"train_dataset": Dataset.from_list(ROWS), "processing_class": tiny_tokenizer()}
        trainer = SFTTrainer(str(folder), config, peft_config=lora_config(kind), **data)
        trainer.train()
        return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history[:2]], trainer.model

    expected, _ = fit(checkpoint(kind, method).with_name("plain"))
    launched()
    actual, model = fit(checkpoint(kind, method))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert accelerate_kt.describe(model).weight_format == (method or "bf16")


@pytest.mark.commands
def test_an_unchanged_script_that_loads_before_it_imports_accelerate(checkpoint, tmp_path):
    script = (
        "import sys, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).requires_grad_(False)\n"
        "print(repr(model.model.layers[0].mlp.experts.down_proj))\n"
        "import accelerate\n"
        "accelerate.Accelerator().prepare(model)\n"
    )
    (tmp_path / "script.py").write_text(script)
    flags = "--use_kt", "--kt_expert_weight_format", "int4", "--num_processes", 2
    result = launch(tmp_path, *flags, "script.py", checkpoint("qwen", "fp8"))
    assert result.stdout.count("LazyParameter(on disk") == 2
    assert "as int4" in result.stderr
