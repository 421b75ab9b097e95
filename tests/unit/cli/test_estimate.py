"""`accelerate-kt estimate`. How near it comes to a real job's peak is for `make benchmark` to say."""

import dataclasses
import json
import os
import random
import re
import shlex
import sys

import huggingface_hub
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import _accelerate_kt_command
import accelerate_kt
from accelerate_kt.cli.estimate.command import main
from accelerate_kt.cli.estimate.memory import DTYPES, MODES, Job, estimate
from accelerate_kt.cli.estimate.plan import Machine, fastest, launch_command
from accelerate_kt.cli.estimate.report import report
from accelerate_kt.cli.estimate.shape import Weights, read_config, shape_of
from accelerate_kt.cli.estimate.shape import build as build_on_meta
from helpers.loading import load_and_prepare, save_checkpoint
from helpers.models import build, transformers_config
from helpers.training import make_accelerator


def shape(kind, experts=4):
    return shape_of(build_on_meta(transformers_config(kind, experts)))


@pytest.fixture(scope="module")
def large():
    """Qwen3-30B-A3B's layers, but few of them."""
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    return shape_of(build_on_meta(transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=3, dtype="bfloat16")))


def held(kind, job):
    os.environ["ACCELERATE_KT_EXPERT_OPTIMIZER"] = job.kt_expert_optimizer
    os.environ["ACCELERATE_KT_TRAINABLE_EXPERTS"] = job.kt_trainable_experts or ""
    model = build(kind, experts=5, dtype=DTYPES[job.dtype]).requires_grad_(job.mode == "full")
    if job.mode == "lora":
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        model = get_peft_model(model, LoraConfig(r=job.lora_rank, target_modules=[], target_parameters=stacks))
    return accelerate_kt.describe(make_accelerator().prepare(model)).host_bytes


@pytest.mark.parametrize("kind", ["granite", "gpt_oss"])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("mode", MODES)
def test_experts_take_what_the_engine_says(kind, dtype, mode):
    job = Job(mode, dtype, lora_rank=3)
    assert estimate(shape(kind, 5), job, has_gpu=False).host["Experts"] == held(kind, job)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "full", "kt_expert_optimizer": "lean"},
        {"mode": "full", "kt_trainable_experts": '{"1": [0, 3]}'},
        {"mode": "full", "kt_trainable_experts": '{"0": [2], "1": [0, 1, 2, 3, 4]}', "kt_expert_optimizer": "lean"},
        {"mode": "lora", "kt_trainable_experts": '{"1": [0, 3]}'},
    ],
    ids=str,
)
def test_lean_and_chosen_experts_take_what_the_engine_says(settings):
    job = Job(dtype="fp32", **settings)
    assert estimate(shape("granite", 5), job, has_gpu=False).host["Experts"] == pytest.approx(held("granite", job))


def test_full_fine_tuning_fits_the_machines_that_the_manual_names():
    thirty = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_attention_heads": 32}
    sizes = shape_of(build_on_meta(transformers.Qwen3MoeConfig(**thirty, head_dim=128, dtype="bfloat16")))
    best = fastest(sizes, Job("full", ranks=2), Machine(192 * 2**30, (24 * 2**30,) * 2))
    assert "--kt_expert_optimizer lean" in launch_command(best)
    assert not fastest(sizes, Job("full", ranks=2), Machine(1e12, (24 * 2**30,) * 2)).is_lean
    large = {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_hidden_layers": 94, "num_attention_heads": 64}
    sizes = shape_of(build_on_meta(transformers.Qwen3MoeConfig(**large, head_dim=128, dtype="bfloat16")))
    assert fastest(sizes, Job("full", trainable_share=0.1, frozen_dense=True), Machine(256e9, (24e9,)))


def test_uneven_shares_are_those_of_real_ranks(ranks):
    job, sizes = Job("full", ranks=2), shape("granite", 5)
    first, second = ranks(2).run(held, "granite", job)
    assert estimate(sizes, job, has_gpu=False).host["Experts"] == first + second
    assert estimate(sizes, dataclasses.replace(job, machines=2), has_gpu=False).host["Experts"] == pytest.approx(first)


@pytest.mark.parametrize(
    ("kind", "method", "weight_format"),
    [("granite", None, None), ("granite", None, "int4"), ("qwen", "fp8", None), ("gpt_oss", "mxfp4", "bf16")],
)
def test_a_loaded_format_takes_what_the_engine_says(tmp_path, kind, method, weight_format):
    folder = save_checkpoint(tmp_path, kind, method)
    needs = estimate(
        shape_of(build_on_meta(read_config(str(folder)))),
        Job("frozen", "fp32", kt_expert_weight_format=weight_format),
        False,
    )
    _, model, _ = load_and_prepare(folder, kind, "frozen", weight_format)
    assert needs.host["Experts"] == pytest.approx(accelerate_kt.describe(model).host_bytes, rel=0.025)  # biases


def test_ranks_of_a_machine_load_one_copy_between_them(large):
    one, eight = (estimate(large, Job("frozen", ranks=ranks, tokens=1), has_gpu=True) for ranks in (1, 8))
    assert eight.host["Experts"] == 2 * sum(layer.weights.count for layer in large.experts)
    assert eight.loading - one.loading == eight.host["Python and libraries"] - one.host["Python and libraries"]


def test_streaming_has_a_budget_that_does_not_grow_with_the_model(large):
    job = Job(kt_expert_device="auto")
    layer = large.experts[0]
    wider = dataclasses.replace(layer, count=10 * layer.count, weights=Weights(10 * layer.weights.count, 1, 1))
    larger = dataclasses.replace(large, blocks=10 * [dataclasses.replace(large.blocks[0], experts=wider)])
    assert 0 < estimate(large, job, True).gpu["Streaming"] == estimate(larger, job, True).gpu["Streaming"] < 1e9
    assert "Streaming" in report("model", large, job, Machine(64e9, ()))
    assert "Streaming" not in report("model", large, Job(), Machine(64e9, ()))


@pytest.mark.parametrize("seed", range(20))
def test_each_setting_moves_the_estimate_the_right_way(large, seed):
    pick = random.Random(seed).choice
    job = Job(pick(MODES), "fp16", pick([2, 4, 6]), 1, pick([1, 300, 8192]), pick([1, 64]), pick([False, True]))

    def needs(has_gpu, **changes):
        result = estimate(large, dataclasses.replace(job, **changes), has_gpu)
        return torch.tensor([result.training, result.gpu_needed], dtype=torch.float64)

    for has_gpu in (False, True):
        for more in ({"tokens": 2 * job.tokens}, {"dtype": "fp32"}, {"lora_rank": 128}, {"mode": "full"}):
            assert torch.all(needs(has_gpu, **more) >= needs(has_gpu)), more
        for less in ({"machines": 2}, {"gradient_checkpointing": True}):
            assert torch.all(needs(has_gpu, **less) <= needs(has_gpu)), less
        assert torch.equal(needs(has_gpu, dtype="bf16")[1], needs(has_gpu)[1])


@pytest.mark.parametrize(
    ("machine", "ranks", "verdict"),
    [
        (Machine(64e9, (24 * 10**9,)), 1, "fits"),
        (Machine(64e9, ()), 2, "fits"),
        (Machine(4e9, ()), 1, "does not fit: too little host memory"),
        (Machine(64e9, (24 * 10**9, 2 * 10**9)), 2, "does not fit: too little GPU memory"),
        (Machine(64e9, (24 * 10**9,)), 2, "does not fit: needs 2 GPUs"),
    ],
)
def test_what_fits(large, machine, ranks, verdict):
    text = report("model", large, Job(ranks=ranks), machine)
    assert f"This job {verdict}." in text
    (row,) = re.findall(r"(?m)^lora +bf16 +off +bf16 .*", text)
    assert row.endswith("yes" if verdict == "fits" else verdict.replace("does not fit", "no"))


@pytest.mark.parametrize(("kind", "is_eager"), [("granite", False), ("gpt_oss", True)])
def test_activations_that_are_not_counted_are_mentioned(kind, is_eager):
    assert ("eager attention" in report("model", shape(kind), Job(), Machine(64e9, ()))) == is_eager


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_takes_no_saving_that_it_does_not_need(large, seed):
    pick = random.Random(seed).choice
    machine = Machine(pick([4, 5, 6, 8, 64]) * 1e9, pick([(), (3e9,), (4e9,), (24e9,)]))
    job, has_gpu = Job(pick(MODES[:2]), tokens=pick([64, 2048, 8192])), bool(machine.gpus)
    if (best := fastest(large, job, machine)) is None:
        savings = {"gradient_checkpointing": True, "chunked_loss": True, "kt_expert_cache": "folder"}
        least = dataclasses.replace(job, kt_expert_weight_format="nl4", kt_offload_dense=has_gpu, **savings)
        assert machine.shortfall(least, estimate(large, least, has_gpu))
        return
    assert machine.shortfall(best, estimate(large, best, has_gpu)) is None
    for name in ("kt_expert_cache", "kt_offload_dense", "offload_activations", "chunked_loss"):
        if getattr(best, name):
            without = dataclasses.replace(best, **{name: getattr(job, name)})
            assert machine.shortfall(without, estimate(large, without, has_gpu)), name


def test_a_plan_quantizes_only_what_does_not_fit_and_keeps_what_was_given(large):
    large = dataclasses.replace(large, blocks=4 * large.blocks, dense=Weights(10**9, 1, 1))  # 14.5 GB of experts

    def plan(host, **given):
        best = fastest(large, Job(tokens=64, **given), Machine(host * 1e9, (24e9,)), given)
        return best.kt_expert_weight_format, best.kt_expert_cache is not None

    assert [plan(host, kt_expert_device="cpu") for host in (64, 14, 9, 6)] == [
        (None, False),
        ("int8", False),
        ("nl4", False),
        ("nl4", True),
    ]
    assert plan(9, kt_expert_weight_format="bf16", kt_expert_device="cpu") == ("bf16", True)
    assert plan(64, kt_expert_cache="folder") == (None, True)


def test_the_launcher_takes_the_planned_command():
    from accelerate.commands.launch import launch_command_parser

    job = Job(kt_expert_cache="my cache", kt_offload_dense=True, retains=True, kt_expert_device="auto")
    args = launch_command_parser().parse_args(shlex.split(launch_command(job))[2:])
    assert (args.training_script, args.flag_kt_expert_cache, args.flag_kt_offload_dense) == (
        "train.py",
        "my cache",
        True,
    )


def test_a_reference_model_doubles_the_frozen_weights(large):
    one, two = (estimate(large, Job("frozen", lora_rank=1, reference_model=flag), True) for flag in (False, True))
    assert two.host["Experts"] == 2 * one.host["Experts"]
    assert two.gpu["Other weights"] == pytest.approx(2 * one.gpu["Other weights"], rel=1e-3)


@pytest.mark.parametrize(("gpu", "said"), [("24", "GPUs of 24.0 GB"), ("24 GiB", "GPUs of 25.8 GB"), ("0", "no GPU")])
def test_the_command_plans_for_another_machine(tmp_path, capsys, gpu, said):
    transformers.Qwen3MoeConfig(num_hidden_layers=3).save_pretrained(tmp_path)
    assert main([str(tmp_path), "--host_memory", "1TB", "--gpu_memory", gpu]) == 0
    output = capsys.readouterr().out
    assert f"1,000.0 GB of host memory, and {said}." in output
    assert f"accelerate launch --use_kt --num_processes 1 {'--kt_expert_device auto ' * (gpu != '0')}train.py" in output


def test_the_command_needs_only_the_config(tmp_path, monkeypatch, capsys):
    config = transformers_config("qwen", 4)
    config.dtype = "float16"
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["accelerate-kt", "estimate", str(tmp_path), "--mode", "FULL", "--tokens", "2e3"])
    assert _accelerate_kt_command.main() == 0
    output = capsys.readouterr().out
    assert "--mode full --dtype fp16 --ranks 1 --machines 1 --tokens 2000" in output
    assert len(re.findall(r"(?m)^(frozen|lora|full) +fp(16|32) +(on|off) +fp", output)) == 12
    assert len(re.findall(r"(?m)^(frozen|lora) +fp16 +(on|off) +(int8|nl4) ", output)) == 8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "cannot read .* custom code"),
        ({"model_type": "llama", "num_hidden_layers": 1}, "LlamaForCausalLM has no routed experts"),
        ({"model_type": "mixtral", "quantization_config": {"quant_method": "awq"}}, "is quantized"),
    ],
)
def test_a_model_that_cannot_be_estimated(tmp_path, capsys, config, message):
    if config is not None:
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    assert main([str(tmp_path)]) == 1
    assert re.fullmatch(f"accelerate-kt estimate: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(("name", "message"), [("no/model", "Hub cannot be reached"), ("./a/b/c", "no folder or file")])
def test_a_model_that_is_not_here(monkeypatch, capsys, name, message):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)  # its variable is read at import
    assert main([name]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu_memory", "lots"], "such as 24"),
        (["--tokens", "0"], "1 or more"),
        (["--dtype", "int4"], "bf16"),
        (["--trainable_share", "25"], "at most 1"),
        (["--kt_trainable_experts", "[1]"], "mapping from layer numbers"),
        (["--kt_expert_optimizer", "lean", "--optim", "adafactor"], "carries out AdamW"),
        (["--machines", "2"], "multiple of --machines"),
    ],
)
def test_a_bad_flag(capsys, flags, message):
    with pytest.raises(SystemExit):
        main(["model", *flags])
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_retained_results_count_for_every_layer(large, tmp_path, capsys):
    recomputed, retained, kept = (
        estimate(large, Job(**job), has_gpu=True).host["Activations"]
        for job in ({"gradient_checkpointing": True}, {"gradient_checkpointing": True, "retains": True}, {})
    )
    assert retained == kept == pytest.approx(3 * recomputed)
    transformers.Qwen3MoeConfig(num_hidden_layers=3).save_pretrained(tmp_path)
    outputs = []
    for policy in ("recompute", "retain"):
        main([str(tmp_path), "--gradient_checkpointing", "--kt_activation_policy", f'{{"cpu": "{policy}"}}'])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] != outputs[1]
