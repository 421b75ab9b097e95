"""Features two at a time, against one plain process. `make test-pairs` runs every pair, and `make test` a sample."""

import math
import os
import random
from contextlib import nullcontext

import pytest
import torch
from accelerate import ParallelismConfig
from accelerate.utils import TorchDynamoPlugin
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.distributed import DistributedConfig

import accelerate_kt
from helpers.models import VOCAB, build
from helpers.pairs import FEATURES, PAIRS, REFUSED, WORDS
from helpers.quantized import as_bytes, numbers, without_repacking
from helpers.training import MAX_NORM, Record, assert_matches, gradients, make_accelerator, make_optimizer
from helpers.training import relative_error as error_of

EXPERTS, HALVES = {"lora_experts", "full_experts"}, {"bf16": torch.bfloat16, "fp16": torch.float16}
PLAN = {"model.layers.*": "free_full_weight", "model.layers.*.mlp": "keep_full_weight"}
ROWS, LENGTH = 8, 8


def sizes_of(pair):
    """Each way of splitting gets two ranks."""
    sizes = {"cp_size": "context" in pair, "dp_replicate_size": "hsdp" in pair, "tp_size": "tensor" in pair}
    sizes["dp_shard_size"] = "context" not in pair or "hsdp" in pair
    return {name: 2 for name, is_on in sizes.items() if is_on}


def load(pair, folder, seed=0, is_plain=False):
    options = {"use_cache": False}
    if pair & EXPERTS:
        options["experts_implementation"] = "eager"
        if pair & HALVES.keys():  # every expert, or rounding would send some tokens to others
            options["num_experts_per_tok"] = 4
    if "qlora" in pair:
        skipped = ["lm_head", "shared_expert_gate"]
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
    if "tensor" in pair and not is_plain:
        sizes = sizes_of(pair)
        options["distributed_config"] = DistributedConfig(
            tp_size=2, fsdp_size=2, dp_replicate_size=sizes.get("dp_replicate_size"), fsdp_cpu_offload="offload" in pair
        )
    model = AutoModelForCausalLM.from_pretrained(folder / ("qwen" if pair & EXPERTS else "dense"), **options)
    torch.manual_seed(seed)
    if pair & {"lora_experts", "qlora"}:
        stacks = ["experts.gate_up_proj", "experts.down_proj"] if "lora_experts" in pair else None
        lora = LoraConfig(r=3, target_modules=["q_proj", "o_proj"], target_parameters=stacks, init_lora_weights=False)
        model = get_peft_model(without_repacking(model), lora)
    if "full_experts" in pair:
        for name, parameter in model.named_parameters():
            parameter.requires_grad |= ".experts." in name
    return model.train()


def accelerator_for(pair):
    fsdp = {
        "ignored_modules": [r".*\.self_attn\.o_proj", "lm_head"] if "ignored" in pair else None,
        "activation_checkpointing": "checkpointing" in pair,
        "cpu_offload": "offload" in pair,
        "mixed_precision_policy": MixedPrecisionPolicy(torch.float16) if pair >= HALVES.keys() else None,
    } | ({"fsdp_plan": PLAN, "auto_wrap_policy": None} if "plan" in pair else {})
    backend = os.environ.get("PAIRS_BACKEND", "aot_eager")
    return make_accelerator(
        kt=bool(pair & EXPERTS),
        fsdp=fsdp,
        parallelism_config=ParallelismConfig(**sizes_of(pair)),
        mixed_precision=min(pair & HALVES.keys(), default="no"),
        gradient_accumulation_steps=2 if "accumulation" in pair else 1,
        dynamo_plugin=TorchDynamoPlugin(backend=backend) if "compile" in pair else None,
    )


def tokens(step):
    return torch.randint(3, VOCAB, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))


def train_alone(pair, folder):
    model, record = load(pair, folder, is_plain=True), Record()
    optimizer = make_optimizer(model)
    for step in range(3):
        loss = model(input_ids=tokens(step), labels=tokens(step)).loss
        loss.backward()
        record.grads = record.grads or gradients(model)
        record.losses.append(loss.item())
        record.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    record.weights = model.state_dict()
    return record


def prepare(accelerator, pair, folder, seed):
    model = load(pair, folder, seed)
    return accelerator.prepare(model, make_optimizer(model))


def train_together(pair, folder, scratch):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    accelerator, record = accelerator_for(pair), Record()
    model, optimizer = prepare(accelerator, pair, folder, seed=accelerator.process_index)
    copies, parts = accelerator.parallelism_config.non_data_parallel_size, accelerator.gradient_accumulation_steps
    for step in range(3):
        record.losses.append(0.0)
        own = tokens(step).chunk(accelerator.num_processes // copies)[accelerator.process_index // copies]
        for ids in own.chunk(parts):
            split = accelerator.maybe_context_parallel([ids], [1]) if "context" in pair else nullcontext()
            with accelerator.accumulate(model), split:
                output = model(input_ids=ids, labels=ids)
                accelerator.backward(output.loss)
            record.losses[-1] += accelerator.reduce(output.loss.detach(), "mean").item() / parts
        record.grads = record.grads or gradients(model)
        record.norms.append(accelerator.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
        if "resume" in pair and step == 0:
            accelerator.save_state(scratch)
            accelerator.wait_for_everyone()
            accelerator.free_memory()
            model, optimizer = prepare(accelerator, pair, folder, seed=7)
            accelerator.load_state(scratch)
    assert features_at_work(model, output) == pair - {"accumulation", "resume"}
    record.weights = {name: value.clone() for name, value in accelerator.get_state_dict(model).items()}
    return record


def features_at_work(model, output):
    """Read off the model, since a setting that is silently dropped would match too."""
    modules, named = list(model.modules()), dict(model.named_parameters())
    experts = {name for name, p in named.items() if ".experts." in name and p.requires_grad}
    meshes = {p.device_mesh for p in named.values() if isinstance(p, DTensor)}
    dimensions = {name for mesh in meshes for name in mesh.mesh_dim_names}
    is_hosted = "kt_experts" in dimensions and accelerate_kt.describe(model).expert_layers == 2
    groups = [g for m in modules if isinstance(m, FSDPModule) for g in fully_shard.state(m)._fsdp_param_groups]
    facts = {
        "lora_experts": is_hosted and any("lora" in name for name in experts),
        "full_experts": is_hosted and any("lora" not in name for name in experts),
        "ignored": not any(isinstance(p, DTensor) for name, p in named.items() if "o_proj" in name),
        "plan": any(isinstance(module, FSDPModule) for name, module in model.named_modules() if name.endswith("mlp")),
        "qlora": any(p.dtype == torch.uint8 and isinstance(p, DTensor) for p in named.values()),
        "context": output.logits.shape[1] == LENGTH // 2,
        "hsdp": "dp_replicate" in dimensions,
        "tensor": "tp" in dimensions,
        "checkpointing": any(hasattr(module, "checkpoint_fn") for module in modules),
        "compile": torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0,
        "offload": all(hasattr(group.offload_policy, "pin_memory") for group in groups),
    } | {name: output.logits.dtype == dtype for name, dtype in HALVES.items()}
    return {name for name, holds in facts.items() if holds}


def refuse(pair, folder):
    with pytest.raises((ValueError, NotImplementedError)) as refusal:
        prepare(accelerator_for(pair), pair, folder, 0)
    return str(refusal.value).lower()


def chosen_pairs():
    """All, or a sample in which every feature appears, and whatever is refused."""
    if os.environ.get("ALL_PAIRS"):
        return PAIRS
    chance, working = random.Random(int(os.environ.get("PAIRS_SEED", "0"))), [p for p in PAIRS if p not in REFUSED]
    cheap = [pair for pair in working if math.prod(sizes_of(pair).values()) <= 4]
    sample = {chance.choice([pair for pair in cheap if feature in pair]) for feature in FEATURES}
    return [pair for pair in PAIRS if pair in sample or pair in REFUSED]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for kind in ("dense", "qwen"):
        build(kind).save_pretrained(folder / kind)
    return folder


@pytest.mark.parametrize("names", chosen_pairs(), ids="+".join)
def test_pair(ranks, folder, tmp_path, names):
    pair = set(names)
    pool = ranks(math.prod(sizes_of(pair).values()))
    if names in REFUSED:
        for message in pool.run(refuse, pair, folder):
            assert all(WORDS[name] in message for name in pair), message
        return
    records, expected = pool.run(train_together, pair, folder, tmp_path), train_alone(pair, folder)
    if "qlora" in pair:
        assert as_bytes(records[0].weights) == as_bytes(expected.weights)
        records[0].weights, expected.weights = numbers(records[0].weights), numbers(expected.weights)
    if not pair & HALVES.keys():
        return assert_matches(records, expected)
    # Each tensor by itself: one whose gradient is not averaged would vanish in a norm over all.
    limit, first = 0.1 if "bf16" in pair else 0.02, records[0]
    assert first.losses == pytest.approx(expected.losses, rel=limit / 10)
    assert first.norms == pytest.approx(expected.norms, rel=limit)
    assert first.grads.keys() == expected.grads.keys()
    assert max(error_of(first.grads, {name: grad}) for name, grad in expected.grads.items()) < limit
    assert error_of(first.weights, expected.weights) < limit / 5
