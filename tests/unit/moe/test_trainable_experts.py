"""`kt_trainable_experts` matches a plain model whose other experts' updates are masked."""

import json
import os
import random

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from trl import DPOConfig, DPOTrainer

from accelerate_kt import busiest_experts, describe
from accelerate_kt.config import keys
from accelerate_kt.fsdp2.units import reshard
from accelerate_kt.moe.ops import mlp
from accelerate_kt.moe.parallel.sharding import local
from accelerate_kt.moe.registry import hosted_layers
from helpers.checkpoints import FULL, SHARDED
from helpers.chosen import CHOSEN, EXPERTS, masks, train_masked
from helpers.exports import export
from helpers.loading import for_mode, launched, load, plain_model, save_checkpoint
from helpers.models import build
from helpers.optimizers import assert_same_updates, optimizer_for
from helpers.tokenizer import tiny_tokenizer
from helpers.trainer import fit
from helpers.training import batch, make_accelerator, make_optimizer, train_prepared

CLOSE = {"rtol": 2e-4, "atol": 2e-5, "check_dtype": False}


def choose(chosen, format=None, **settings):
    launched(format)
    os.environ["ACCELERATE_KT_TRAINABLE_EXPERTS"] = json.dumps(chosen)
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": str(value) for name, value in settings.items()})


def model_of(checkpoint, kind, mode):
    return build(kind, mode, EXPERTS) if kind == "module_list" else for_mode(load(checkpoint), kind, mode)


def start(checkpoint, kind, mode, chosen=CHOSEN, fsdp=FULL, checkpointing=False, optimizer=None, **settings):
    choose(chosen, **settings)
    accelerator, model = make_accelerator(fsdp=fsdp), model_of(checkpoint, kind, mode)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return accelerator, *accelerator.prepare(
        model, optimizer_for(model, optimizer) if optimizer else make_optimizer(model)
    )


def train(*args, **kwargs):
    return train_prepared(*start(*args, **kwargs))


def assert_same(record, expected):
    torch.testing.assert_close([record.losses, record.norms], [expected.losses, expected.norms], **CLOSE)
    torch.testing.assert_close(record.weights, dict(expected.weights), **CLOSE)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize("kind", ["qwen", "gpt_oss", "module_list"])
def test_matches_masked_updates(ranks, tmp_path, kind, mode, size):
    checkpoint, generator = (
        None if kind == "module_list" else save_checkpoint(tmp_path, kind),
        random.Random(kind + mode),
    )
    for chosen in CHOSEN, {generator.randrange(2): generator.sample(range(EXPERTS), generator.randint(2, EXPERTS))}:
        options = {"checkpointing": kind == "qwen", "activation_policy": '{"cpu": "retain"}'}
        record = ranks(size).run(train, checkpoint, kind, mode, chosen, **options)[0]
        assert_same(record, train_masked(model_of(checkpoint, kind, mode), chosen))


@pytest.mark.parametrize(("method", "format", "size"), [(None, "int4", 2), ("fp8", None, 1)])
def test_the_others_stay_quantized_and_on_disk(ranks, tmp_path, method, format, size):
    checkpoint = save_checkpoint(tmp_path, method=method)
    model, exact = plain_model(checkpoint, format), plain_model(checkpoint).state_dict()
    for name, mask in masks(model, CHOSEN).items():
        model.get_parameter(name).data[mask] = exact[name][mask]
    results = ranks(size).run(train_and_count, checkpoint, format=format, expert_cache=tmp_path / "cache")
    assert_same(results[0][0], train_masked(model, CHOSEN))
    assert all(format_name == f"fp32 and {format or method}" or size > 1 for _, format_name, _ in results)
    assert sum(held for *_, held in results) == 4 * 3 * 64 * 32 * 12  # a gradient and two moments for four experts


def train_and_count(checkpoint, **settings):
    _, model, optimizer = job = start(checkpoint, "qwen", "full", **settings)
    record = train_prepared(*job)
    model(input_ids=batch(0), labels=batch(0)).loss.backward()
    experts = [slot.parameter for layer in hosted_layers(model) for slot in layer.slots()]
    held = [t for p in experts for t in (p.grad, *optimizer.state.get(p, {}).values()) if t is not None and t.ndim]
    assert describe(model).is_mapped and describe(model).chosen_experts == 4
    return record, describe(model).weight_format, sum(local(t).nbytes for t in held)


@pytest.mark.parametrize(("mode", "products"), [("full", 2), ("lora", 4)])
def test_only_chosen_experts_cost_gradients_or_state(tmp_path, monkeypatch, mode, products):
    _, model, optimizer = job = start(save_checkpoint(tmp_path), "qwen", mode)
    computed, wgrad = [], mlp.grouped_wgrad
    monkeypatch.setattr(mlp, "grouped_wgrad", lambda *args: (computed.extend(args[2]), wgrad(*args)))
    if mode == "lora":
        with model.disable_adapter():  # after which PEFT unfreezes every factor
            pass
    train_prepared(*job, range(1))
    assert len(computed) == 4 * products
    with_state = sum(
        optimizer.state[p]["exp_avg"].numel()
        for n, p in model.named_parameters()
        if ".experts." in n and p in optimizer.state
    )
    assert with_state == 4 * {"full": 3 * 64 * 32, "lora": 3 * (64 + 64 + 32 + 64)}[mode]


@pytest.mark.parametrize(("name", "size"), [("torch.optim:Adagrad", 1), ("torch.optim:Adagrad", 2)])
def test_state_from_before_prepare_is_narrowed(ranks, tmp_path, name, size):
    model = load(checkpoint := save_checkpoint(tmp_path))
    expected = train_masked(model, {0: [1, 3]}, optimizer_for(model, name))
    assert_same(ranks(size).run(train, checkpoint, "qwen", "full", {0: [1, 3]}, optimizer=name)[0], expected)


def test_with_the_lean_optimizer(ranks, tmp_path):
    expected = train_masked(load(checkpoint := save_checkpoint(tmp_path)), CHOSEN).weights
    weights = ranks(2).run(train, checkpoint, "qwen", "full", expert_optimizer="lean")[0].weights
    assert_same_updates(weights, load(checkpoint).state_dict(), expected, 0.15)


def save_and_go_on(folder, checkpoint, mode, resumes, **options):
    job = start(checkpoint, "qwen", mode, **options)
    if resumes:
        job[0].load_state(folder / "first")
    else:
        train_prepared(*job, range(1))
        job[0].save_state(folder / "first")
    weights = train_prepared(*job, range(1, 3)).weights
    job[0].save_state(folder / "last")
    job[1].save_pretrained(folder / "pretrained")
    return weights


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=batch(0)).logits


def load_with_another_choice(folder, checkpoint, mode):
    with pytest.raises(ValueError, match=r"trained the experts \[0\] of .* this job trains \[2\]"):
        start(checkpoint, "qwen", mode, CHOSEN | {1: [2]})[0].load_state(folder)


@pytest.mark.parametrize(
    ("mode", "size", "other_size", "fsdp"),
    [("full", 1, 2, FULL), ("full", 2, 1, SHARDED), ("lora", 1, 2, FULL), ("lora", 2, 1, FULL)],
)
def test_checkpoints_hold_what_trained_and_export_merges_it(ranks, tmp_path, mode, size, other_size, fsdp):
    checkpoint = save_checkpoint(tmp_path, dtype=torch.float32)
    train_masked(expected := model_of(checkpoint, "qwen", mode), CHOSEN)
    weights = ranks(size).run(save_and_go_on, tmp_path, checkpoint, mode, False, fsdp=fsdp)[0]
    if (mode, size) == ("full", 1):
        stored = load_file(tmp_path / "last" / "trained_weights.safetensors")
        assert [len(value) for name, value in sorted(stored.items()) if ".experts." in name] == [3, 3, 1, 1]
    saved = PeftModel.from_pretrained(load(checkpoint), tmp_path / "pretrained") if mode == "lora" else None
    for model in saved or load(tmp_path / "pretrained"), load(export(tmp_path / "last", tmp_path / "merged")):
        torch.testing.assert_close(logits_of(model), logits_of(expected), rtol=1e-3, atol=1e-3)
    for count, tolerance in (size, {"rtol": 0, "atol": 0}), (other_size, CLOSE):
        resumed = ranks(count).run(save_and_go_on, tmp_path, checkpoint, mode, True, fsdp=fsdp)[0]
        torch.testing.assert_close(resumed, weights, **tolerance)
    ranks(size).run(load_with_another_choice, tmp_path / "first", checkpoint, mode)


def fit_chosen(*args, **kwargs):
    choose(CHOSEN)
    return fit(*args, state_dict_type="FULL_STATE_DICT", **kwargs)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("mode", ["full", "lora"])
def test_trainer_saves_only_what_trained(ranks, tmp_path, mode, size):
    options = {"checkpoint": save_checkpoint(tmp_path, dtype=torch.float32), "mode": mode}
    weights = ranks(size).run(fit_chosen, tmp_path / "first", options, trl=True)[0][1]
    expected = model_of(options["checkpoint"], "qwen", mode)
    for name, mask in masks(expected, CHOSEN).items():
        moved = weights[name] != expected.state_dict()[name]
        assert not moved[~mask].any() and moved.any() == expected.get_parameter(name).requires_grad
    assert not list((tmp_path / "first" / "checkpoint-1").glob("model*.safetensors"))
    resumed = ranks(size).run(fit_chosen, tmp_path / "again", options, tmp_path / "first" / "checkpoint-1", trl=True)
    torch.testing.assert_close(resumed[0][1], weights, rtol=0, atol=0)
    ranks(size).run(fit_chosen, tmp_path / "small", options, trl=True, save_only_model=True)
    expected.load_state_dict(weights)
    for index, source in enumerate(["first/checkpoint-3", "first/final", "small/checkpoint-3"]):
        merged = export(tmp_path / source, tmp_path / f"merged-{index}", "--base", options["checkpoint"])
        torch.testing.assert_close(logits_of(load(merged)), logits_of(expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", ["full", "lora"])
def test_one_process_has_the_stock_state_dict_and_merges(tmp_path, mode):
    train_masked(expected := model_of(checkpoint := save_checkpoint(tmp_path), "qwen", mode), CHOSEN)
    _, model, _ = start(checkpoint, "qwen", mode)
    before = describe(model)
    model.load_state_dict(expected.state_dict())
    assert describe(model) == before
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    model = model.merge_and_unload() if mode == "lora" else model
    model.save_pretrained(tmp_path / "saved")
    for each in model, load(tmp_path / "saved"):
        torch.testing.assert_close(logits_of(each), logits_of(expected), rtol=1e-4, atol=1e-4)


def resume_with_other_layers(folder, kind):
    job = (
        start(None, "module_list", "full", {0: [1]})
        if kind == "module_list"
        else start(kind, "qwen", "full", {0: [*range(5)]})
    )
    train_prepared(*job, range(1))
    job[0].save_state(folder)
    other = (
        start(None, "module_list", "full", {0: [2]})
        if kind == "module_list"
        else start(kind, "qwen", "full", {1: [*range(5)]})
    )
    with pytest.raises(ValueError, match="Set `kt_trainable_experts` as when it was saved"):
        other[0].load_state(folder)


def test_another_choice_is_refused_where_nothing_is_split(ranks, tmp_path):
    for index, kind in enumerate(["module_list", save_checkpoint(tmp_path)]):
        ranks(1).run(resume_with_other_layers, tmp_path / f"state-{index}", kind)


def fit_one_layer(*args):
    choose({0: [1, 3]})
    return fit(*args, state_dict_type="FULL_STATE_DICT")[1]


def test_trainer_resumes_on_another_number_of_ranks(ranks, tmp_path):
    options = {"checkpoint": save_checkpoint(tmp_path)}
    expected = ranks(1).run(fit_one_layer, tmp_path / "first", options)[0]
    resumed = ranks(2).run(fit_one_layer, tmp_path / "again", options, tmp_path / "first" / "checkpoint-1")[0]
    torch.testing.assert_close(resumed, expected, **CLOSE)


def rewards_of_dpo(folder, checkpoint):
    choose({0: [1, 3]}, "nl4")
    if torch.distributed.is_initialized():
        os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")
    settings = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    settings |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 1e-2}
    data = Dataset.from_list([{"prompt": "a b", "chosen": " c d", "rejected": " e"}] * 16)
    trainer = DPOTrainer(
        load(checkpoint),
        load(checkpoint),
        DPOConfig(str(folder), **settings),
        train_dataset=data,
        processing_class=tiny_tokenizer(),
    )
    trainer.train()
    return [entry["rewards/margins"] for entry in trainer.state.log_history[:2]]


@pytest.mark.parametrize("size", [1, 2])
def test_a_reference_starts_equal_to_the_policy_and_follows_it(ranks, tmp_path, size):
    first, second = ranks(size).run(rewards_of_dpo, tmp_path, save_checkpoint(tmp_path))[0]
    assert first == pytest.approx(0, abs=1e-6) and abs(second) > 1e-4


def copy_adapter_as_trl_does(checkpoint):
    _, model, _ = job = start(checkpoint, "qwen", "lora", {0: [1, 3]})
    train_prepared(*job, range(1))
    trained = logits_of(model)
    assert len([name for name in job[0].get_state_dict(model, adapter_only=True) if ".experts." in name]) in (0, 8)
    model.add_adapter("ref", model.peft_config["default"])
    reshard(model)
    for name, parameter in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(parameter.data)
    model.set_adapter("ref")
    torch.testing.assert_close(logits_of(model), trained)


@pytest.mark.parametrize("size", [1, 2])
def test_a_later_trainer_can_copy_the_adapter(ranks, tmp_path, size):
    ranks(size).run(copy_adapter_as_trl_does, save_checkpoint(tmp_path))


def refused(chosen, mode, message):
    choose(chosen)
    model = build("qwen", "lora").requires_grad_(True) if mode == "both" else build("qwen", mode)
    with pytest.raises(ValueError, match=message):
        make_accelerator().prepare(model)


@pytest.mark.parametrize("size", [1, 2])
def test_bad_choices_are_refused(ranks, size):
    ranks(size).run(
        refused, {2: [0]}, "full", "names layer 2, which has no routed experts. Those are in the layers 0, 1"
    )
    ranks(size).run(refused, {1: [4]}, "full", "names expert 4 of layer 1. Its experts are numbered from 0 to 3")
    ranks(size).run(refused, {1: [0]}, "frozen", "nothing in `model.layers.1.mlp.experts` has `requires_grad`")
    ranks(size).run(refused, {1: [0]}, "both", "both weights that train and an adapter")


def test_the_setting_is_read_as_people_write_it():
    for written in '{"1": [3, 0, 3]}', {1: (0, 3)}, {"1": torch.tensor([3, 0])}, {1: range(0, 4, 3)}:
        assert keys.TRAINABLE_EXPERTS.read(written, "it") == {1: [0, 3]}
    for written in "{1: [0]}", [0], {0: 1}, {0: [-1]}, {0: [0.5]}, {"a": [0]}, {0: "12"}, {0: [0], "0": [1]}:
        with pytest.raises(ValueError, match="must be a mapping from layer numbers to lists of experts"):
            keys.TRAINABLE_EXPERTS.read(written, "it")


def busiest_then_train(checkpoint, batches):
    launched()
    accelerator, model = make_accelerator(), load(checkpoint).train()
    chosen = busiest_experts(model, batches[accelerator.process_index :: accelerator.num_processes], 0.4)
    assert model.training
    accelerator.state.kt_config.kt_config = {"kt_trainable_experts": chosen}
    return chosen, train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


@pytest.mark.parametrize("size", [1, 2])
def test_the_busiest_experts_are_those_of_the_routers_without_padding(ranks, tmp_path, size):
    model, mask = load(checkpoint := save_checkpoint(tmp_path)), (torch.arange(5) < 2).long().expand(12, -1)
    batches = [{"input_ids": batch(step) * mask, "attention_mask": mask} for step in range(2)]
    routed = zip(*(model(**each, output_router_logits=True).router_logits for each in batches), strict=True)
    counts = [torch.cat(each)[mask.flatten().repeat(2) == 1].topk(2).indices.flatten().bincount() for each in routed]
    expected = {
        layer: sorted(each.argsort(descending=True, stable=True)[:2].tolist()) for layer, each in enumerate(counts)
    }
    assert busiest_experts(model, batches, 0.4) == expected  # with KT off
    results = ranks(size).run(busiest_then_train, checkpoint, batches)
    assert [chosen for chosen, _ in results] == [expected] * size
    assert_same(results[0][1], train_masked(model, expected))


def test_the_busiest_of_a_module_list():
    model, batches = build("module_list", reachable=2), [{"input_ids": batch(0), "labels": batch(0)}]
    assert busiest_experts(model, batches, 0.5) == {0: [0, 1], 1: [0, 1]}
    with pytest.raises(ValueError, match="`share` is 25"):
        busiest_experts(model, batches, 25)
    with pytest.raises(ValueError, match="No token reached"):
        busiest_experts(model, [], 0.5)
