"""Where things are: experts on the host, and the rest on the GPU."""

import gc

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import accelerate_kt
from accelerate_kt.moe.weights.storage import on_disk_storage
from helpers import families, jobs
from helpers.commands import launch
from helpers.jobs import Job
from helpers.models import build
from helpers.training import (
    assert_matches,
    assert_placed,
    gradients,
    make_accelerator,
    make_optimizer,
    train_plain,
    train_prepared,
)


@pytest.mark.parametrize(
    ("kind", "mode"), [("qwen", "lora"), ("grouped", "full"), ("grouped", "frozen"), ("module_list", "lora")]
)
def test_trains_with_the_rest_on_the_gpu(kind, mode):
    accelerator = make_accelerator(cpu=False)
    model = build(kind, mode)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    assert_placed(model)
    assert not torch.autograd.is_multithreading_enabled()
    assert_matches([train_prepared(accelerator, model, optimizer)], train_plain(build(kind, mode)), tolerance=1e-4)


def test_later_moves_change_the_type_but_not_the_device():
    model = make_accelerator(cpu=False).prepare(build("qwen", "lora")).to("cuda", torch.float16)
    assert_placed(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


def test_experts_come_back_from_the_device():
    assert_placed(make_accelerator(cpu=False).prepare(build("qwen", "lora").to("cuda")))


def test_trainer_never_moves_the_experts(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_KT", "true")
    assert_placed(Trainer(build("qwen", "lora"), TrainingArguments(tmp_path)).model)


def wrapped_by_kt_kernel():
    model = nn.Sequential(nn.Linear(2, 2), nn.ModuleDict({"experts": nn.Linear(2, 2).requires_grad_(False)}))
    model[1]._is_kt_moe_wrapper, model[1]._experts_attr = True, "experts"
    return model


@pytest.mark.parametrize("skip", [True, False])
def test_skip_device_placement_concerns_wrapped_models(monkeypatch, skip):
    monkeypatch.setenv("ACCELERATE_KT_SKIP_DEVICE_PLACEMENT", str(skip))
    model = make_accelerator(cpu=False).prepare_model(wrapped_by_kt_kernel(), device_placement=True)
    assert model[0].weight.device.type == ("cpu" if skip else "cuda")


def test_a_sharded_checkpoint_on_one_nccl_rank(tmp_path):
    flags = (
        "--use_kt",
        "--use_fsdp",
        "--fsdp_version",
        2,
        "--fsdp_state_dict_type",
        "SHARDED_STATE_DICT",
        "--num_processes",
        1,
    )
    launch(tmp_path, *flags, "-m", "helpers.job", "lora", CUDA_VISIBLE_DEVICES=0)
    record, facts = torch.load(tmp_path / "rank0.pt", weights_only=False)
    assert (facts["is_fsdp2"], facts["expert_layers"]) == (True, 2)
    assert_matches([record], train_plain(build("granite", "lora")), tolerance=1e-4)


def gathered_norms(base):
    accelerator = Accelerator()
    model, ids = accelerator.prepare(AutoModelForCausalLM.from_pretrained(base)), torch.tensor(jobs.PROMPT).cuda()
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    norms = (
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9),
        accelerator.clip_grad_norm_(model.parameters(), 1e9),
    )
    return [accelerator.gather(norm).tolist() for norm in norms]


def test_the_gradient_norm_can_be_gathered(ranks, tmp_path):
    [torchs, accelerates], _ = ranks(2).run(gathered_norms, jobs.write_checkpoint(tmp_path, Job("loop")))
    assert torchs == accelerates == [torchs[0]] * 2


def unread_after_making_the_trainer(job, base):
    trainer = jobs.make_trainer(job, base, f"{base}/output", 2)
    stacks = [p for name, p in trainer.model.named_parameters() if "experts" in name and p.ndim == 3]
    return [bool(on_disk_storage(stack)) for stack in stacks]


@pytest.mark.needs("trl")
def test_activation_offloading_leaves_experts_unread_and_matches(ranks, stock, tmp_path):
    job = Job("sft", options=(("activation_offloading", True),))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    assert ranks(2).run(unread_after_making_the_trainer, job, base) == [[True] * 4] * 2
    expected = stock(jobs.run, Job("sft"), base, tmp_path / "stock", 2)
    jobs.assert_same_training(ranks(2).run(jobs.run, job, base, tmp_path / "kt", 2)[0], expected, "fp32")


def reference_of(job, base):
    reference = jobs.make_trainer(job, base, f"{base}/output", 2).ref_model
    assert_placed(reference)
    summary = accelerate_kt.describe(reference)
    return summary.expert_layers, summary.local_experts, summary.mode


@pytest.mark.needs("trl")
@pytest.mark.parametrize(
    "job", [Job("dpo", "full"), Job("kto", "full"), Job("grpo", "full", options=(("beta", 0.1),))], ids=str
)
def test_a_reference_model_is_on_the_engine_and_split(ranks, tmp_path, job):
    assert ranks(2).run(reference_of, job, jobs.write_checkpoint(tmp_path, job)) == [(2, 4, "frozen")] * 2


def with_a_table():
    table = {"ple_layer_ids": [2], "ngram_vocab_size_base": 40_000, "ple_embed_dim": 64, "eos_token_id": 0}
    return AutoModelForCausalLM.from_config(families.tiny_model("qwen4_exp", **table).config)


def test_a_table_with_fp32_masters_gives_rows_in_the_models_type():
    model, ids = with_a_table().bfloat16(), torch.arange(1, 9)[None]
    expected = model(input_ids=ids, labels=ids, use_cache=False).loss.item()
    model = make_accelerator(cpu=False).prepare(model)
    assert model.model.layers[1].ple.ple_embedding.ngram_embedding.weight.dtype == torch.float32
    loss = model(input_ids=ids.cuda(), labels=ids.cuda(), use_cache=False).loss
    assert loss.item() == pytest.approx(expected, rel=0.01)


def train_with_a_table(base, is_frozen):
    accelerator = Accelerator()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = AutoModelForCausalLM.from_pretrained(base, device_map="auto")
    if is_frozen:
        model = get_peft_model(model, LoraConfig(target_modules=[], target_parameters=jobs.STACKS))
    [table] = [p for name, p in model.named_parameters() if "ngram_embedding" in name]
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    model, optimizer = accelerator.prepare(model, optimizer)
    placing = torch.cuda.max_memory_allocated() - before
    ids, losses = torch.arange(1, 17, device="cuda").view(accelerator.num_processes, -1, 8), []
    for _ in range(2):
        batch = ids[accelerator.process_index]
        accelerator.backward(loss := model(input_ids=batch, labels=batch, use_cache=False).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
        grad = gradients(model).get("model.layers.1.ple.ple_embedding.ngram_embedding.weight")
        optimizer.step()
        model.zero_grad()
    return losses, grad, table.device.type, placing < table.nbytes


@pytest.mark.parametrize(("size", "is_frozen"), [(1, True), (2, False)])
def test_a_table_that_the_model_keeps_off_the_gpu_stays_on_the_host(ranks, stock, tmp_path, size, is_frozen):
    with_a_table().save_pretrained(tmp_path)
    expected_losses, expected_grad, place, _ = stock(train_with_a_table, str(tmp_path), is_frozen)
    assert (place, expected_grad is None) == ("cuda", is_frozen)
    for losses, grad, *placing in ranks(size).run(train_with_a_table, str(tmp_path), is_frozen):
        assert placing == ["cpu", True]
        torch.testing.assert_close((losses[0], grad), (expected_losses[0], expected_grad), rtol=1e-3, atol=1e-5)


@pytest.mark.needs("trl")
def test_dpo_precomputes_its_reference_with_the_policy(ranks, stock, tmp_path):
    job = Job("dpo", options=(("precompute_ref_log_probs", True),))
    base = jobs.write_checkpoint(tmp_path / "base", job)
    expected = stock(jobs.run, job, base, tmp_path / "stock", 2)
    jobs.assert_same_training(ranks(2).run(jobs.run, job, base, tmp_path / "kt", 2)[0], expected, "fp32")
