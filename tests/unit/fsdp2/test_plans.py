"""FSDP plans, and models that Transformers has sharded by theirs."""

import random

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from helpers.models import build, with_lora
from helpers.ranks import heard
from helpers.training import (
    assert_matches,
    batch,
    gradients,
    make_accelerator,
    make_optimizer,
    relative_error,
    resumed,
    train_plain,
    train_prepared,
)

FREE, KEEP = "free_full_weight", "keep_full_weight"
LAYERS = ["model.layers.0", "model.layers.1"]


def planning(plan=None, **fsdp):
    return make_accelerator(kt=False, fsdp={"auto_wrap_policy": None, "fsdp_plan": plan} | fsdp)


def layout(model):
    """The units but for the root, and which of them hold full weights between forward and backward."""
    units = {}
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule) and name:
            units.setdefault(fully_shard.state(module), []).append(name.removeprefix("base_model.model."))
    output = model(input_ids=batch(0), labels=batch(0))
    kept = {
        name.removeprefix("base_model.model.")
        for name, module in model.named_modules()
        if name and isinstance(module, FSDPModule) and not isinstance(next(module.parameters()), DTensor)
    }
    output["loss"].backward()
    model.zero_grad()
    return sorted(map(sorted, units.values())), kept


def train_by_plan(options, plan, fsdp):
    accelerator = planning(plan, **fsdp)
    model = build(**options, seed=accelerator.process_index)
    with heard() as said:
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
    return layout(model), train_prepared(accelerator, model, optimizer), said


TAIL, TIED = ["lm_head", "model.norm"], ["lm_head", "model.embed_tokens", "model.norm"]
OWN = [TAIL, ["model.embed_tokens"], *([layer] for layer in LAYERS)]


@pytest.mark.parametrize(
    ("options", "plan", "fsdp", "units", "kept"),
    [
        ({"kind": "qwen"}, None, {}, OWN, TAIL),
        ({"kind": "qwen", "mode": "lora"}, None, {"activation_checkpointing": True}, OWN, TAIL),
        ({"kind": "qwen"}, None, {"reshard_after_forward": False}, OWN, [*TIED, *LAYERS]),
        ({"kind": "dense"}, None, {"cpu_ram_efficient_loading": True}, [TIED, *([la] for la in LAYERS)], TIED),
        (
            {"kind": "dense", "mode": "lora"},
            {"model.layers.1": KEEP, "model.layers.*": FREE, "model.layers.*.mlp": FREE, "lm_head": FREE},
            {"auto_wrap_policy": "transformer_based_wrap"},
            [[LAYERS[0]], [f"{LAYERS[0]}.mlp"], [LAYERS[1]], [f"{LAYERS[1]}.mlp"]],  # the tied head joins the root
            [LAYERS[1]],
        ),
        ({"kind": "grouped"}, {"layers.*": FREE, "head": KEEP}, {}, [["head"], ["layers.0"], ["layers.1"]], ["head"]),
    ],
)
def test_units_and_resharding_follow_the_plan(ranks, options, plan, fsdp, units, kept):
    results = ranks(2).run(train_by_plan, options, plan, fsdp)
    assert results[0][0] == (units, set(kept))
    assert results[0][2] == []
    assert_matches([record for _, record, _ in results], train_plain(build(**options)))


def shard_without_a_plan():
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=2)
    with heard() as said:
        planning().prepare(build("grouped"))
        planning().prepare(transformers.GPT2LMHeadModel(config))
    return said


def test_no_plan_and_no_policy_is_reported(ranks):
    hand_written, entries, gpt2 = ranks(2).run(shard_without_a_plan)[0]
    assert "HandWritten has no FSDP plan" in hand_written
    assert "match none of its modules" in entries and "'transformer.layers.*'" in entries
    assert "GPT2LMHeadModel has no FSDP plan" in gpt2


def choose_no_wrap():
    with heard() as said:
        model = planning(auto_wrap_policy="NO_WRAP").prepare(build("dense"))
    return said, isinstance(model.model.layers[0], FSDPModule)


def test_no_wrap_is_a_choice(ranks):
    assert ranks(2).run(choose_no_wrap)[0] == ([], False)


def follow_bad_plan(plan, message):
    accelerator, model = planning(plan, activation_checkpointing=plan is None), build("grouped")
    optimizer, before = make_optimizer(model), [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(ValueError, match=message):
        accelerator.prepare(model, optimizer)
    assert all(map(torch.equal, optimizer.param_groups[0]["params"], before))


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"layer.*": FREE, "head": KEEP}, r"\['layer\.\*'\], which match no module.*layers\.0"),
        ({"layers": FREE}, r"`layers`, a ModuleList.*`layers\.\*`"),
        (None, "`activation_checkpointing` wraps layers, but nothing names those of HandWritten"),
    ],
)
def test_bad_plans_are_refused_by_name_with_nothing_lost(ranks, plan, message):
    ranks(2).run(follow_bad_plan, plan, message)


def tied_at_random(seed):
    chance, model = random.Random(seed), build("grouped")
    model.head.weight = model.embed.weight
    if seed % 2:
        model.layers[1].shared_expert.w1.weight = model.layers[0].shared_expert.w3.weight
    if seed % 3:
        model.layers[1].router = model.layers[0].router
    entries = ["embed", "head", "layers.*", "layers.0", "layers.*.router", "layers.1.shared_expert", "layers.*.experts"]
    model.fsdp_plan = {entry: chance.choice([FREE, KEEP]) for entry in chance.sample(entries, chance.randint(1, 6))}
    return model


def train_tied(seed):
    accelerator, model = planning(cpu_ram_efficient_loading=bool(seed % 2)), tied_at_random(seed)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    record = train_prepared(accelerator, model, optimizer)
    assert model.head.weight is model.embed.weight
    return record


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_keeps_any_ties(ranks, seed):
    assert_matches(ranks(2).run(train_tied, seed), train_plain(tied_at_random(seed)))


@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_tied_embeddings_resume(ranks, tmp_path, state_dict_type):
    fsdp = {"auto_wrap_policy": None, "state_dict_type": state_dict_type}
    assert_matches(ranks(2).run(resumed, tmp_path, {"kind": "dense"}, kt=False, fsdp=fsdp), train_plain(build("dense")))


def save_tied(folder):
    accelerator, model = planning(), build("dense")
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    train_prepared(accelerator, model, optimizer)
    model.save_pretrained(folder, state_dict=accelerator.get_state_dict(model))


def test_tied_embeddings_load_tied_in_transformers(ranks, tmp_path):
    ranks(2).run(save_tied, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.testing.assert_close(loaded.state_dict(), train_plain(build("dense")).weights, rtol=2e-4, atol=2e-5)


def with_fp32_norms():
    model = build("dense", dtype=torch.bfloat16)
    for layer in model.model.layers:
        layer.input_layernorm.float().register_forward_hook(lambda module, args, output: output.bfloat16())
    return model


def backward_with_fp32_norms():
    model = planning().prepare(with_fp32_norms())
    model(input_ids=batch(0), labels=batch(0)).loss.backward()
    return gradients(model)


def test_modules_kept_in_fp32_get_their_own_units(ranks):
    grads, expected = ranks(2).run(backward_with_fp32_norms)[0], train_plain(with_fp32_norms(), 1).grads
    torch.testing.assert_close(grads, expected)


def backward_with_dropout(checkpoints):
    model = build("dense")
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    model = planning(activation_checkpointing=checkpoints).prepare(model.train())
    torch.manual_seed(0)
    model(input_ids=batch(0), labels=batch(0), use_cache=False).loss.backward()
    return gradients(model)


def test_checkpointing_replays_dropout(ranks):
    torch.testing.assert_close(*(ranks(2).run(backward_with_dropout, choice)[0] for choice in (True, False)))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    build("dense").save_pretrained(folder)
    return folder


def load_sharded(folder, mode="full"):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
    torch.manual_seed(torch.distributed.get_rank())
    return with_lora(model, "dense") if mode == "lora" else model


def train_presharded(folder, scratch, mode, options):
    accelerator = Accelerator(cpu=True) if options is None else make_accelerator(kt=False, **options)
    model = load_sharded(folder, mode)
    states = {fully_shard.state(module) for module in model.modules()}
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    assert {fully_shard.state(module) for module in model.modules()} == states
    start = accelerator.get_state_dict(model)
    start = {name: value.clone() for name, value in start.items()}
    facts = any(hasattr(module, "checkpoint_fn") for module in model.modules()), LAYERS[0] in layout(model)[1]
    record = train_prepared(accelerator, model, optimizer)
    accelerator.save_state(scratch)
    accelerator.load_state(scratch)
    return record, start, facts


@pytest.mark.parametrize(
    ("mode", "options", "facts"),
    [
        ("full", None, (False, False)),
        ("full", {"fsdp": {"activation_checkpointing": True}}, (True, False)),
        ("full", {"fsdp": {"reshard_after_forward": False}}, (False, True)),
        ("lora", None, (False, False)),
        ("lora", {"gradient_accumulation_steps": 2}, (False, False)),
    ],
    ids=str,
)
def test_a_model_that_transformers_sharded(ranks, checkpoint, tmp_path, mode, options, facts):
    (first, start, found), (second, _, _) = ranks(2).run(train_presharded, checkpoint, tmp_path, mode, options)
    model = build("dense", mode)
    model.load_state_dict(start)
    assert found == facts
    assert_matches([first, second], train_plain(model))


def test_mixed_precision_reaches_a_model_that_transformers_sharded(ranks, checkpoint, tmp_path):
    record, _, _ = ranks(2).run(train_presharded, checkpoint, tmp_path, "full", {"mixed_precision": "bf16"})[0]
    assert 1e-4 < relative_error(record.grads, train_plain(build("dense")).grads) < 0.05


def add_adapters_under_tensor_parallelism(folder):
    accelerator = make_accelerator(kt=False, parallelism_config=ParallelismConfig(tp_size=2, dp_shard_size=2))
    split = DistributedConfig(tp_size=2, fsdp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=split)
    with pytest.raises(ValueError, match=r"tensor parallelism.*lora_A.* was added"):
        accelerator.prepare(with_lora(model, "dense"))


def test_adapters_that_would_not_be_averaged_are_refused(ranks, checkpoint):
    ranks(4).run(add_adapters_under_tensor_parallelism, checkpoint)


def ask_too_late(folder, fsdp):
    accelerator, model = make_accelerator(kt=False, fsdp=fsdp), load_sharded(folder)
    for prepare in (accelerator.prepare, accelerator.prepare_model):  # Trainer calls the second
        with pytest.raises(ValueError, match=f"already sharded this model, so `{next(iter(fsdp))}` cannot"):
            prepare(model)


@pytest.mark.parametrize(
    "fsdp",
    [
        {"ignored_modules": "lm_head"},
        {"cpu_offload": True},
        {"fsdp_plan": {"lm_head": KEEP}},
        {"auto_wrap_policy": "size_based_wrap", "min_num_params": 10},
        {"transformer_cls_names_to_wrap": ["LlamaMLP"]},
    ],
    ids=str,
)
def test_settings_that_come_too_late_are_refused_by_name(ranks, checkpoint, fsdp):
    ranks(2).run(ask_too_late, checkpoint, fsdp)


class RewardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.score = build("qwen").model, nn.Linear(16, 1)

    def forward(self, input_ids, labels):
        states = self.body(inputs_embeds=self.body.embed_tokens.weight[input_ids]).last_hidden_state
        return {"loss": self.score(states).square().mean()}


def shard_reward_model():
    model = planning().prepare(RewardModel())
    model(batch(0), None)["loss"].backward()
    return layout(model)[0]


def test_the_layers_in_the_plan_of_an_inner_model_are_used(ranks):
    assert ranks(2).run(shard_reward_model)[0] == [["body.layers.0"], ["body.layers.1"]]
