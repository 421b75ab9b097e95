"""What a pass costs in device operations, copies and waits, and that experts kept on the GPU change no result."""

import collections
import gc
import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accelerate_kt
from accelerate_kt.moe import calibration
from accelerate_kt.moe.layers import base
from accelerate_kt.moe.ops import page_locking, schedule, streaming
from accelerate_kt.moe.ops.transfer import CPU, transfer
from accelerate_kt.moe.registry import hosted_layers
from helpers.loading import for_mode, load, rounded_to, save_checkpoint
from helpers.models import build, with_lora
from helpers.ranks import heard
from helpers.training import assert_matches, batch, make_optimizer, train_plain, train_prepared

GPU = torch.device("cuda", 0)
SCALE = 16  # by which Qwen3-30B-A3B's widths shrink. Operations do not depend on them, and bytes do by its square.


class Counts(TorchDispatchMode):
    """Counts kernels, and the copies in each direction with their bytes. `order` has the products and the copies."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes, self.order = collections.Counter(), collections.Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.__name__
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        source = args[1] if name.startswith("copy_") else args[0] if name.startswith("_to_copy") else None
        if source is not None and source.is_cpu != tensors[0].is_cpu:
            kind = "upload" if source.is_cpu else "download"
            assert (source if source.is_cpu else tensors[0]).is_pinned() or (kind := f"pageable {kind}")
        elif not tensors or func.is_view or "empty" in name:
            return result
        elif tensors[0].is_cuda:
            kind = "kernel"
        else:
            kind = "host copy" if re.match(r"copy_|_to_copy|clone|cat|index", name) else "host"
        self.calls[kind] += 1
        self.bytes[kind] += tensors[0].nbytes
        self.order.append(name if kind == "kernel" else kind)
        return result


def prepared(model, **settings):
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": str(value) for name, value in settings.items()})
    accelerator = Accelerator(kt_config=accelerate_kt.KTransformersPlugin(enabled=True))
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def qwen3_layer(trains=False, **settings):
    sizes = {"hidden_size": 2048 // SCALE, "moe_intermediate_size": 1024 // SCALE, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=1, vocab_size=8)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = prepared(model if trains else with_lora(model, "grouped", r=2, target_modules=[]), **settings)[1]
    return model, next(module for name, module in model.named_modules() if name.endswith("mlp.experts"))


def count_a_pass(experts, tokens, skew=0.0):
    torch.manual_seed(0)
    scores = torch.rand(tokens, 128) + skew * torch.rand(128)
    weights, ids = (each.to(GPU) for each in scores.topk(8))
    states = torch.randn(tokens, 2048 // SCALE, device=GPU).bfloat16().requires_grad_()
    for _ in range(2):
        with Counts() as counts:
            experts(states, ids, weights.requires_grad_()).backward(states.detach())
    return counts


@pytest.fixture
def _to_scale(monkeypatch):
    monkeypatch.setattr(schedule, "STREAMED_WEIGHTS", schedule.STREAMED_WEIGHTS // SCALE**2 * 1024 // 768)
    monkeypatch.setattr(page_locking, "SMALLEST", page_locking.SMALLEST // SCALE**2)
    monkeypatch.setattr(streaming, "_THIN", streaming._THIN // SCALE**2)


@pytest.mark.usefixtures("_to_scale")
@pytest.mark.parametrize("skew", [0, 0.3])
@pytest.mark.parametrize(("format", "most"), [("bf16", 800), ("int4", 1200)])
def test_streaming_takes_few_operations_and_reads_weights_where_they_lie(format, most, skew):
    model, experts = qwen3_layer(expert_device="gpu", expert_weight_format=format)
    counts = count_a_pass(experts, 4096, skew)
    assert counts.calls["kernel"] <= most
    assert not any("pageable" in kind for kind in counts.calls)
    for weight in hosted_layers(model)[0]._stored_weights():
        assert getattr(weight, "values", weight).is_pinned() if format == "int4" else weight.is_pinned()


@pytest.mark.usefixtures("_to_scale")
def test_without_room_to_lock_weights_are_staged_and_locks_end_with_them(monkeypatch):
    _, experts = qwen3_layer(expert_device="gpu")
    locked, weights = count_a_pass(experts, 256), 2 * 128 * 3 * 128 * 64 * 2
    before = len(page_locking._locked)
    del _, experts
    Accelerator().free_memory()
    gc.collect()
    assert len(page_locking._locked) < before
    page_locking._decline.cache_clear()
    monkeypatch.setattr(page_locking, "host_memory", lambda: 0)
    with heard() as said:
        staged = count_a_pass(qwen3_layer(expert_device="gpu")[1], 256)
    assert sum("host memory is short" in line for line in said) == 1
    assert staged.bytes["host copy"] - locked.bytes["host copy"] == weights
    assert locked.bytes["host copy"] / 4 < 0.1 * weights  # adapters, of four times the rank 8 to scale


def is_left_out_of_a_fork(address):
    for start, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()):
        if int(start, 16) <= address < int(end, 16):
            return "dc" in flags.split()
    return False


def test_locked_pages_are_left_out_of_a_fork_and_a_lock_ends_when_its_storage_moves():
    weight = torch.zeros(2**20)
    middle = weight.data_ptr() + 2**21
    assert not is_left_out_of_a_fork(middle)
    assert page_locking.page_lock(weight, GPU) and is_left_out_of_a_fork(middle)
    release = page_locking._locked[weight.untyped_storage()].release
    assert not page_locking.page_lock(weight.share_memory_(), GPU)
    assert not release.alive and not is_left_out_of_a_fork(middle)


def test_a_gradient_of_one_expanded_value_comes_back():
    value = torch.ones(1, 1, device=GPU, requires_grad=True)
    transfer(CPU, value)[0].sum().backward()
    assert value.grad.item() == 1


def test_weights_that_train_travel_in_the_compute_type():
    counts, weights = count_a_pass(qwen3_layer(trains=True, expert_device="gpu")[1], 256), 128 * 3 * 128 * 64
    assert counts.bytes["upload"] == pytest.approx(2 * 2 * weights, rel=0.05)
    assert counts.bytes["download"] == pytest.approx(2 * weights, rel=0.05)


def test_the_cpu_mode_copies_once_each_way_in_each_pass_and_waits_twice(monkeypatch):
    from simulated_cuda import device_count

    experts = qwen3_layer()[1]
    counts = count_a_pass(experts, 64)
    assert {kind: n for kind, n in counts.calls.items() if "load" in kind} == {"upload": 2, "download": 2}
    if device_count():  # only the simulator counts waits
        from simulated_cuda.counters import counters

        states, ids = (
            torch.randn(4, 128, device=GPU).bfloat16().requires_grad_(),
            torch.arange(32, device=GPU).view(4, 8),
        )
        before = counters().syncs
        experts(states, ids, torch.ones(4, 8, device=GPU, requires_grad=True)).backward(states.detach())
        assert counters().syncs - before == 2


def deepseek():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "moe_intermediate_size": 8, "vocab_size": 40, "n_group": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Glm4MoeConfig(**sizes, num_hidden_layers=2, first_k_dense_replace=0, initializer_range=0.2)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_shared_expert_runs_while_the_host_computes(checkpointing):
    model = deepseek()
    if checkpointing:
        model.gradient_checkpointing_enable()
    job = prepared(model)
    with Counts() as counts, torch.no_grad():
        model.model.layers[0].mlp(torch.randn(2, 50, 16, device=GPU))
    products = [kind for kind in counts.order if re.match("mm|linear|upload|download", kind)]
    assert [kind if "load" in kind else "product" for kind in products] == [
        "product",
        "download",
        *["product"] * 3,
        "upload",
    ]
    assert_matches([train_prepared(*job)], train_plain(deepseek()), 1e-4)


def test_a_model_with_a_shared_expert_can_be_pickled():
    model, ids = prepared(deepseek())[1], batch(0).to(GPU)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)


def train(options, settings):
    job = prepared(build(**options), **settings)
    return train_prepared(*job), accelerate_kt.describe(job[1])


@pytest.mark.parametrize(
    ("size", "options", "settings"),
    [
        (1, {"kind": "gpt_oss", "mode": "lora", "checkpointing": "non-reentrant"}, {"num_gpu_experts": 2}),
        (1, {"kind": "module_list", "mode": "lora"}, {"num_gpu_experts": 3, "expert_weight_format": "int8"}),
        (2, {"kind": "qwen", "mode": "lora"}, {"num_gpu_experts": 1, "expert_weight_format": "int4"}),
        (2, {"kind": "granite", "mode": "frozen"}, {"num_gpu_experts": 9, "expert_device": "gpu"}),
    ],
)
def test_experts_on_the_gpu_train_as_on_the_cpu(ranks, size, options, settings):
    records, summaries = zip(*ranks(size).run(train, options, settings), strict=True)
    assert_matches(records, train_plain(rounded_to(build(**options), settings.get("expert_weight_format"))), 1e-4)
    assert {summary.gpu_experts for summary in summaries} == {2 * min(settings["num_gpu_experts"], 4 // size)}


def train_loaded(checkpoint):
    job = prepared(for_mode(load(checkpoint), "qwen", "lora"), num_gpu_experts=1)
    return train_prepared(*job), accelerate_kt.describe(job[1]), accelerate_kt.stats(job[1])


def test_two_ranks_keep_lazily_loaded_experts_on_their_gpus_and_report_their_copies(ranks, tmp_path):
    expected = train_plain(for_mode(load(checkpoint := save_checkpoint(tmp_path)), "qwen", "lora"))
    records, summaries, figures = zip(*ranks(2).run(train_loaded, checkpoint), strict=True)
    assert_matches(records, expected, 1e-4)
    assert [summary.gpu_experts for summary in summaries] == [2, 2]
    for each in figures:
        shares = each.host_experts_share, each.copies_share, each.waiting_share
        assert min(shares) > 0 and sum(shares) < 1


def test_the_busiest_stay_and_never_cross_the_bus_again():
    uploaded = [count_a_pass(qwen3_layer(expert_device="gpu")[1], 512, 0.3).bytes["upload"]]
    model, experts = qwen3_layer(num_gpu_experts=16)
    uploaded.append(count_a_pass(experts, 512, 0.3).bytes["upload"])
    assert uploaded[0] - uploaded[1] == pytest.approx(2 * 16 * 3 * 128 * 64 * 2, rel=0.05)
    (load,), kept = accelerate_kt.stats(model).expert_load, hosted_layers(model)[0].gpu_experts
    assert load[kept].min() >= load.sort(descending=True).values[16]


@pytest.mark.parametrize("change", ["merge", "data"])
def test_the_gpus_copy_follows_a_change_of_weights_that_were_mapped_from_a_file(tmp_path, change):
    build("granite").save_pretrained(tmp_path)

    def load():
        torch.manual_seed(0)
        return with_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "granite")

    plain, ids = load(), batch(0)
    model = prepared(load(), num_gpu_experts=4)[1]
    before = model(input_ids=ids.to(GPU)).logits.cpu()
    for each in (plain, model):
        if change == "merge":
            each.merge_adapter()
        else:
            next(p for name, p in each.named_parameters() if name.endswith("down_proj")).data.mul_(2)
    expected = plain(input_ids=ids).logits
    assert change == "merge" or not torch.allclose(before, expected, atol=1e-2)
    torch.testing.assert_close(model(input_ids=ids.to(GPU)).logits.cpu(), expected, rtol=1e-3, atol=1e-3)


def test_a_checkpoint_keeps_the_choice(tmp_path):
    job = prepared(build("qwen", "lora", experts=8), num_gpu_experts=2)
    train_prepared(*job, range(1))
    job[0].save_state(tmp_path)
    again = prepared(build("qwen", "lora", experts=8))
    again[0].load_state(tmp_path)
    assert train_prepared(*again, range(1, 3)).losses == train_prepared(*job, range(1, 3)).losses
    first, second = ([layer.gpu_experts for layer in hosted_layers(model)] for model in (job[1], again[1]))
    assert first == second != [[0, 1], [0, 1]]


def test_weights_that_train_stay_off_the_gpu():
    with heard() as said:
        assert accelerate_kt.describe(prepared(build("qwen"), num_gpu_experts=2)[1]).gpu_experts == 0
    assert any("keeps only frozen experts" in line for line in said)


@pytest.mark.parametrize(
    ("kind", "mode", "expected"), [("qwen", "lora", (False, 4)), ("module_list", "full", (True, 0))]
)
def test_the_threshold_is_measured_on_the_jobs_own_work(monkeypatch, kind, mode, expected):
    seen, run = set(), base.ExpertLayer._run_trial

    def spy(self, function, projections, *args):
        seen.update((p.weight.requires_grad, 0 if p.lora_a is None else p.lora_a.shape[1]) for p in projections)
        return run(self, function, projections, *args)

    monkeypatch.setattr(base.ExpertLayer, "_run_trial", spy)
    monkeypatch.setattr(calibration, "_require_same_results", lambda *_: None)
    prepared(build(kind, mode), expert_device="auto")
    assert seen == {expected}
