"""`kt_expert_cache` gives the results of experts in memory, and never uses a file that is not theirs."""

import copy
import errno
import mmap
import os
import random
import resource
import shutil
import signal
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers

import accelerate_kt
from accelerate_kt.loading.experts import FileSource
from accelerate_kt.moe.registry import hosted_layers
from accelerate_kt.moe.weights import expert_cache, memory_check, prefetch
from accelerate_kt.moe.weights.storage import local_weights
from accelerate_kt.utils.write_tracking import read_address
from helpers.loading import for_mode, launched, load, load_and_prepare, save_checkpoint
from helpers.models import with_lora
from helpers.training import batch, make_accelerator, train_prepared

VARIABLE = "ACCELERATE_KT_EXPERT_CACHE"


def files_in(cache):
    return sorted(cache.glob("*/*.experts"))


def file_behind(parameter):
    """Return the file from which a weight is mapped, or None if it is in anonymous memory."""
    held = local_weights(parameter.detach())
    address = read_address(held if isinstance(held, torch.Tensor) else held.values)
    with open("/proc/self/maps") as lines:
        for line in lines:
            span, _, _, _, _, *path = line.split()
            start, stop = (int(each, 16) for each in span.split("-"))
            if start <= address < stop:
                return path[0] if path and path[0].endswith(".experts") else None
    raise AssertionError(address)


def matrices(model):
    return [slot.parameter for layer in hosted_layers(model) for slot in layer.matrix_slots()]


def train(folder, kind, format, cache, may_read=True, loader=load):
    """Return what training gave, and how many of this rank's matrices are not mapped."""
    os.environ[VARIABLE] = str(cache or "")
    with pytest.MonkeyPatch.context() as patch:
        for method in () if may_read else ("read", "read_quantized"):
            patch.delattr(FileSource, method)
        accelerator, model, optimizer = load_and_prepare(folder, kind, "lora", format, loader)
        record = train_prepared(accelerator, model, optimizer)
    assert ("mapped from disk" in str(accelerate_kt.describe(model))) == bool(cache)
    held = [p for p in matrices(model) if len(local_weights(p.detach()))]
    return record, sum(file_behind(parameter) is None for parameter in held)


def assert_identical(actual, expected):
    torch.testing.assert_close(vars(actual), vars(expected), rtol=0, atol=0)


def load_in_bf16(folder):
    return load(folder, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("kind", "method", "format", "loader"),
    [
        ("qwen", None, None, load),
        ("qwen", None, None, load_in_bf16),
        ("granite", None, "nl4", load),
        ("qwen", "fp8", None, load),
        ("qwen", "fp8", "int8", load),
        ("gpt_oss", "mxfp4", None, load),
    ],
)
def test_results_are_those_in_memory_and_a_second_start_reads_no_base(ranks, tmp_path, kind, method, format, loader):
    folder, cache = save_checkpoint(tmp_path, kind, method), tmp_path / "cache"
    for size, may_read in (2, True), (1, False), (2, False):  # what two ranks wrote serves one
        expected = ranks(size).run(train, folder, kind, format, None, loader=loader)
        cached = ranks(size).run(train, folder, kind, format, cache, may_read, loader)
        for (ours, unmapped), (theirs, in_memory) in zip(cached, expected, strict=True):
            assert_identical(ours, theirs)
            assert (unmapped, in_memory) == (0, 4)
    assert len(files_in(cache)) == 2


def logits(folder, cache, format="int4"):
    os.environ[VARIABLE] = str(cache or "")
    with torch.no_grad():
        return load_and_prepare(folder, "qwen", "frozen", format)[1](input_ids=batch(0)).logits


def count_writes(folder, cache):
    write, written = expert_cache._LayerFile._write, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expert_cache._LayerFile, "_write", lambda *args: written.append(write(*args)))
        return logits(folder, cache), len(written)


def as_a_job_of_its_own(folder, cache):
    os.environ.update({VARIABLE: str(cache), "WORLD_SIZE": "1", "ACCELERATE_KT_EXPERT_WEIGHT_FORMAT": "int4"})
    write, written = expert_cache._LayerFile._write, []
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(expert_cache._LayerFile, "_write", lambda *args: written.append(write(*args)))
        return accelerate_kt.from_pretrained(folder, dtype=torch.float32)(input_ids=batch(0)).logits, len(written)


def test_jobs_that_start_together_write_each_layer_once(ranks, tmp_path):
    folder = save_checkpoint(tmp_path)
    results, writes = zip(*ranks(2).run(as_a_job_of_its_own, folder, tmp_path / "cache"), strict=True)
    assert sum(writes) == 2
    assert all(torch.equal(result, logits(folder, None)) for result in results)


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_file_is_written_anew(tmp_path, seed):
    folder, cache = save_checkpoint(tmp_path), tmp_path / "cache"
    expected = logits(folder, cache).clone()
    first, second = files_in(cache)
    whole = first.read_bytes()
    cut = random.Random(seed).randrange(len(whole) // 2)
    damaged = [
        b"",
        whole[:cut],
        whole[:-1],
        whole[:cut] + whole[cut + 4096 :],
        whole.replace(b'"version": 1', b'"version": 2'),
        second.read_bytes(),
    ][seed]
    first.unlink()
    first.write_bytes(damaged)
    result, writes = count_writes(folder, cache)
    assert torch.equal(result, expected)
    assert (writes, first.read_bytes()) == (1, whole)


def test_another_model_in_the_same_place_replaces_the_stale_files(tmp_path):
    folder, cache = save_checkpoint(tmp_path), tmp_path / "cache"
    os.environ[VARIABLE] = str(cache)
    running = load_and_prepare(folder, "qwen", "frozen", "int4")[1]
    before = running(input_ids=batch(0)).logits
    shutil.rmtree(folder)
    save_checkpoint(tmp_path, seed=1)
    result, writes = count_writes(folder, cache)
    assert (writes, len(files_in(cache))) == (2, 2)
    assert torch.equal(result, logits(folder, None))
    assert torch.equal(running(input_ids=batch(0)).logits, before)


def test_models_and_formats_share_a_folder(tmp_path):
    cache = tmp_path / "a cache" / "é"
    jobs = [(save_checkpoint(tmp_path / str(seed), seed=seed), format) for seed, format in enumerate(["int4", "nl4"])]
    jobs.append((jobs[0][0], "nl4"))
    for folder, format in 2 * jobs:
        assert torch.equal(logits(folder, cache, format), logits(folder, None, format))
    assert len(files_in(cache)) == 6


def mapped_after_an_early_pass(folder, cache):
    os.environ[VARIABLE] = str(cache)
    launched()
    model = for_mode(load_in_bf16(folder), "qwen", "lora")
    with torch.no_grad():
        model(input_ids=batch(0))
    models = copy.deepcopy(model), make_accelerator().prepare(model)
    return all(file_behind(parameter) for each in models for parameter in matrices(each))


@pytest.mark.parametrize("size", [1, 2])
def test_experts_stay_mapped_through_a_pass_before_prepare_and_in_a_copy(ranks, tmp_path, size):
    assert all(ranks(size).run(mapped_after_an_early_pass, save_checkpoint(tmp_path), tmp_path / "cache"))


def test_a_reward_model_shares_the_files_of_its_policy(tmp_path, monkeypatch):
    logits(folder := save_checkpoint(tmp_path), tmp_path / "cache")
    monkeypatch.delattr(FileSource, "read")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    assert accelerate_kt.describe(make_accelerator().prepare(model.requires_grad_(False))).is_mapped


def test_a_merge_does_not_reach_the_files(tmp_path):
    folder, cache = save_checkpoint(tmp_path), tmp_path / "cache"
    os.environ[VARIABLE] = str(cache)
    model = load_and_prepare(folder, "qwen", loader=load_in_bf16)[1]
    weight, before = matrices(model)[0], [file.read_bytes() for file in files_in(cache)]
    values = weight.detach().clone()
    model.merge_adapter()
    assert not torch.equal(weight, values)
    assert [file.read_bytes() for file in files_in(cache)] == before


@pytest.mark.parametrize("saves_with_cache", [False, True])
def test_a_checkpoint_resumes_with_or_without_it(tmp_path, announced, saves_with_cache):
    folder, results = save_checkpoint(tmp_path), []
    for saves in (True, False):
        os.environ[VARIABLE] = str(tmp_path / "cache") if saves == saves_with_cache else ""
        accelerator, model, optimizer = load_and_prepare(folder, "qwen", format="nl4")
        if saves:
            train_prepared(accelerator, model, optimizer)
        (accelerator.save_state if saves else accelerator.load_state)(tmp_path / "state")
        results.append(model(input_ids=batch(0)).logits)
    assert torch.equal(*results)
    assert not any("format" in said for said in announced())


def with_a_file_size_limit(folder, cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN  # so the write fails, as on a full disk
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(Exception, match=r"expert cache in .* cannot be written: .*Free some space"):
            logits(folder, cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("size", [1, 2])
def test_a_disk_that_fills_up_is_a_clear_error_and_leaves_nothing(ranks, tmp_path, size):
    ranks(size).run(with_a_file_size_limit, save_checkpoint(tmp_path), cache := tmp_path / "cache")
    assert {file.suffix for file in cache.glob("*/*")} <= {".lock"}


def test_a_disk_that_is_too_small_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    monkeypatch.delattr(FileSource, "read")
    with pytest.raises(OSError, match=r"it needs .* GB more.*`kt_expert_cache`") as error:
        logits(save_checkpoint(tmp_path), tmp_path / "cache")
    assert error.value.__cause__.errno == errno.ENOSPC


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(OSError, match=r"Not a directory.*name another folder in `kt_expert_cache`"):
        logits(save_checkpoint(tmp_path), tmp_path / "cache")


def test_experts_that_do_not_fit_need_it(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_check, "host_memory", lambda with_swap: 20_000)
    with pytest.raises(MemoryError, match="`kt_expert_cache`"):
        logits(folder := save_checkpoint(tmp_path), None)
    assert logits(folder, tmp_path / "cache").isfinite().all()


def test_experts_that_train_stay_in_memory_with_a_notice(tmp_path, announced):
    os.environ[VARIABLE] = str(tmp_path / "cache")
    model = load_and_prepare(save_checkpoint(tmp_path), "qwen", "full")[1]
    assert not any(map(file_behind, matrices(model)))
    assert sum("`kt_expert_cache` holds only frozen experts" in said for said in announced()) == 1


def switch_transformer(folder):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 2, "vocab_size": 64, "num_experts": 3}
    layers = {"num_layers": 2, "num_sparse_encoder_layers": 2, "dropout_rate": 0, "router_jitter_noise": 0}
    torch.manual_seed(0)
    model = transformers.SwitchTransformersEncoderModel(transformers.SwitchTransformersConfig(**sizes, **layers))
    model.save_pretrained(folder)
    return type(model)


def encode(kind, folder, cache):
    os.environ[VARIABLE] = str(cache or "")
    launched("int8")
    model = kind.from_pretrained(folder).requires_grad_(False)
    model.encoder.embed_tokens = model.shared  # FSDP2 refuses two modules with one weight
    model = make_accelerator().prepare(model)
    mapped = {file_behind(parameter) for parameter in matrices(model) if parameter.numel()}
    return model(input_ids=batch(0)).last_hidden_state, len(mapped - {None})


@pytest.mark.parametrize("size", [1, 2])
def test_experts_in_a_module_list_have_one_file_for_each_layer(ranks, tmp_path, size):
    kind = switch_transformer(tmp_path / "model")
    cached, expected = (ranks(size).run(encode, kind, tmp_path / "model", cache) for cache in (tmp_path / "c", None))
    for (ours, files), (theirs, _) in zip(cached, expected, strict=True):
        assert torch.equal(ours, theirs)
        assert files == 2


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_the_next_layer_is_read_ahead_in_both_passes_but_not_for_one_token(tmp_path, monkeypatch, checkpointing):
    os.environ[VARIABLE] = str(tmp_path / "cache")
    launched("int4")
    model = for_mode(load(save_checkpoint(tmp_path)), "qwen", "frozen")
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
    model = make_accelerator().prepare(with_lora(model, "qwen").train())
    sizes = {file_behind(layer.matrix_slots()[0].parameter): n for n, layer in enumerate(hosted_layers(model))}
    starts = {read_address(local_weights(matrices(model)[2 * n]).values): n for n in sizes.values()}
    read = []

    def submit(touch, views):
        assert all(isinstance(view.base.obj, mmap.mmap) for view in views)
        touch(views)
        read.append(starts[views[0].ctypes.data])

    monkeypatch.setattr(prefetch._reader, "submit", submit)
    model(input_ids=batch(0)[:1, :1])
    assert read == []
    loss = model(input_ids=batch(0), labels=batch(0)).loss
    assert read == [1]
    loss.backward()
    assert read == [1, 0]


@pytest.mark.parametrize("seed", range(10))
def test_with_too_little_room_the_kept_layers_are_spread_and_the_rest_fit_beside_them(monkeypatch, seed):
    pick = random.Random(seed)
    count = pick.randrange(12, 95)
    room, held, reads = pick.randrange(4, count), set(), []

    def submit(action, views):
        (index,) = views[0].tolist()
        if action is prefetch._read and index not in held:
            reads.append(index)
        (held.add if action is prefetch._read else held.discard)(index)

    monkeypatch.setattr(prefetch, "room_for_files", lambda: room)
    monkeypatch.setattr(prefetch._reader, "submit", submit)
    schedule = prefetch.Schedule([[np.array([index], np.uint8)] for index in range(count)])
    held.add(0)
    for _ in range(2):
        reads.clear()
        for index, is_backward in [*((i, False) for i in range(count)), *((i, True) for i in reversed(range(count)))]:
            assert index in held
            schedule.enter(index, is_backward)
            held.add(index)
            assert len(held) <= room
    kept = sorted(set(range(count)) - schedule._passing)
    assert len(kept) == room - 3
    assert not set(reads) & set(kept)
    assert max(np.diff([*kept, count])) <= 3 * count / len(kept)
