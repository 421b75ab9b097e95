"""What the engine cannot run is refused, with the cause and the remedy, on every rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.finegrained_fp8 import FP8Experts

from helpers.models import StackedExperts, build, lora_config
from helpers.training import batch, make_accelerator, make_optimizer, prepared


def dense():
    return build("dense")


def extra_scale():
    model = build("qwen")
    model.model.layers[1].mlp.experts.register_buffer("down_proj_scale", torch.ones(4))
    return model


def fp8():
    model = build("qwen")
    model.model.layers[0].mlp.experts = FP8Experts(model.config, block_size=(4, 4))
    return model


def norm_in_a_module_list_expert():
    model = build("module_list")
    model.layers[0].experts[1].norm = nn.LayerNorm(4)
    return model


def with_activation(activation):
    model = build("grouped")
    model.layers[1].experts = StackedExperts(4, activation=activation)
    return model


def unusual_activation():
    return with_activation(lambda gate: F.silu(gate.clamp(max=7)))


def dropout_inside():
    return with_activation(lambda gate: F.dropout(F.silu(gate), 0.1))


class WithCapacity(StackedExperts):
    def forward(self, x, index, weights):
        queue = F.one_hot(index, 4).flatten(0, 1).cumsum(0).view(*index.shape, 4).gather(2, index[..., None])[..., 0]
        return super().forward(x, index, weights * (queue <= max(8, len(x) // 2)))


class WithSideEffect(StackedExperts):
    def forward(self, x, index, weights):
        self.penalty = weights.mean()
        return super().forward(x, index, weights)


class SkipsSmallWeights(StackedExperts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights * (weights > 1e-3))


class PassesThroughExpert2(StackedExperts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights * (index != 2)) + x * (weights * (index == 2)).sum(1, keepdim=True)


class DetachesWeights(StackedExperts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights.detach())


class ScalesInEvaluation(StackedExperts):
    def forward(self, x, index, weights):
        return super().forward(x, index, weights) * (1 if self.training else 0.9)


class PassesThroughIndex4(StackedExperts):
    def forward(self, x, index, weights):
        routed = super().forward(x, index.clamp(max=3), weights * (index < 4))
        return routed + x * (weights * (index == 4)).sum(1, keepdim=True)


class SkipsWhatItLacks(StackedExperts):
    def forward(self, x, index, weights):
        return super().forward(x, index.clamp(0, 3), weights * ((index >= 0) & (index < 4) & (weights > 0)))


def capacity_limit():
    return nn.Sequential(WithCapacity(4))


def side_effect():
    return nn.Sequential(WithSideEffect(4))


def tied_to_the_dense_part():
    model = build("module_list")
    model.layers[0].experts[0].w1.weight = model.layers[0].shared_expert.w1.weight
    return model


def lora_on_a_bias():
    config = LoraConfig(target_modules=[], target_parameters=["experts.down_proj_bias"])
    return get_peft_model(build("gpt_oss"), config)


def not_loaded():
    return build("qwen").to("meta")


def prepare_error(make_model):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        make_accelerator().prepare(make_model())
    return str(caught.value)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("make_model", "cause", "remedy"),
    [
        (dense, "no routed experts were found in LlamaForCausalLM", "kt_expert_modules"),
        (extra_scale, "model.layers.1.mlp.experts.down_proj_scale", "dequantized"),
        (fp8, "model.layers.0.mlp.experts.gate_up_proj", "dequantized"),
        (norm_in_a_module_list_expert, "layers.0.experts.1.norm.weight", "move that tensor"),
        (unusual_activation, "`layers.1.experts` (StackedExperts) does not compute", "_apply_gate"),
        (dropout_inside, "does not compute", "nn.ModuleList"),
        (capacity_limit, "does not compute", "nn.ModuleList"),
        (side_effect, "sets `self.penalty`", "outside the experts"),
        (tied_to_the_dense_part, "layers.0.experts.0.w1.weight", "its own copy"),
        (lora_on_a_bias, "down_proj_bias", "target_parameters"),
        (not_loaded, "meta device", "Load their weights"),
    ],
)
def test_refused_models(ranks, make_model, cause, remedy, size):
    for message in ranks(size).run(prepare_error, make_model):
        assert cause in message
        assert remedy in message


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        (SkipsSmallWeights, "very small or large routing weights"),
        (PassesThroughExpert2, "some of its experts"),
        (DetachesWeights, "gradients"),
        (ScalesInEvaluation, "evaluation"),
    ],
)
def test_experts_that_are_a_weighted_sum_only_at_times(kind, case):
    assert f"does not compute what the expert engine would, for {case}." in prepare_error(lambda: kind(4))


def route(kind, index, weight):
    """Only the last rank routes so."""
    accelerator, model = make_accelerator(), build("grouped")
    model.layers[0].experts = kind(4)
    plain, experts = copy.deepcopy(model.layers[0].experts), accelerator.prepare(model).layers[0].experts
    index, weight = (index, weight) if accelerator.is_last_process else (0, 0.5)
    arguments = torch.randn(1, 16), torch.tensor([[1, index]]), torch.tensor([[0.5, weight]])
    try:
        torch.testing.assert_close(experts(*arguments), plain(*arguments))
    except ValueError as error:
        return str(error)
    return "matches"


@pytest.mark.parametrize(
    ("kind", "index", "weight", "size", "outcome"),
    [
        (PassesThroughIndex4, 4, 0.5, 1, "has 4 experts, but a token was routed to index 4"),
        (PassesThroughIndex4, 4, 0.5, 2, "On rank 1, `layers.0.experts` has 4 experts"),
        (PassesThroughIndex4, 4, 0.0, 1, "matches"),
        (StackedExperts, -1, 0.5, 1, "routed to index -1"),
        (StackedExperts, 150, 0.5, 1, "routed to index 150"),
        (StackedExperts, 2, -0.5, 1, "matches"),
        (SkipsWhatItLacks, -1, 0.5, 1, "matches"),
        (SkipsWhatItLacks, 150, 0.5, 2, "matches"),
        (SkipsWhatItLacks, 2, -0.5, 1, "negative routing weight"),
    ],
)
def test_unusual_routing_matches_or_is_refused(ranks, kind, index, weight, size, outcome):
    assert all(outcome in each for each in ranks(size).run(route, kind, index, weight))


def faulty_on_rank_1():
    return extra_scale() if torch.distributed.get_rank() else build("qwen")


def unequal_expert_counts():
    return build("qwen", experts=4 + torch.distributed.get_rank())


def sharded_already():
    model = build("qwen")
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (faulty_on_rank_1, "down_proj_scale"),
        (unequal_expert_counts, "but rank 1 has"),
        (sharded_already, "already split"),
    ],
)
def test_refused_on_every_rank(ranks, make_model, cause):
    assert all(cause in message for message in ranks(2).run(prepare_error, make_model))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("layers.0.mlp.experts", r"matches no module.*model\.layers\.0\.mlp\.experts"),
        (r".*\.mlp", r"matches `model\.layers\.0\.mlp` .* cannot run"),
        ("*.experts", "must be a regular expression"),
    ],
)
def test_bad_expert_pattern(pattern, message):
    plugin = KTransformersPlugin(enabled=True, kt_config={"kt_expert_modules": pattern})
    with pytest.raises(ValueError, match=message):
        Accelerator(cpu=True, kt_config=plugin).prepare(build("qwen"))


def leave_experts_out_of_the_optimizer():
    accelerator, model = make_accelerator(), build("qwen", "lora")
    others = [p for name, p in model.named_parameters() if ".experts." not in name]
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(others))
    accelerator.backward(model(input_ids=batch(0), labels=batch(0)).loss)
    with pytest.raises(ValueError, match=r"8 parameters .* in no prepared optimizer.*experts.*lora_A"):
        optimizer.step()


@pytest.mark.parametrize("size", [1, 2])
def test_trainable_parameters_outside_the_optimizer(ranks, size):
    ranks(size).run(leave_experts_out_of_the_optimizer)


def misuse_optimizers():
    accelerator, model = make_accelerator(), build("qwen")
    early = make_optimizer(model)
    with pytest.raises(ValueError, match="the model comes first"):
        accelerator.prepare(early)
    model = accelerator.prepare(model)
    for use in (lambda: accelerator.prepare(early), early.step):
        with pytest.raises(ValueError, match="from before the model was sharded"):
            use()
    with pytest.raises(ValueError, match="not be averaged"):
        accelerator.prepare(model, torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))]))


def test_optimizers_that_would_train_the_wrong_tensors(ranks):
    ranks(2).run(misuse_optimizers)


def run_different_layers():
    accelerator, model, _ = prepared({"kind": "grouped"})
    experts = model.layers[accelerator.process_index].experts
    with pytest.raises(RuntimeError, match=r"rank 0 runs `layers\.0\.experts`.*rank 1 runs `layers\.1\.experts`"):
        experts(torch.ones(1, 16), torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2))


def test_ranks_out_of_step(ranks):
    ranks(2).run(run_different_layers)


def add_adapter_late():
    _, model, _ = prepared({"kind": "grouped", "mode": "lora"})
    model.add_adapter("late", lora_config("grouped", target_modules=[]))
    model.set_adapter("late")
    with pytest.raises(RuntimeError, match="Add every adapter before `prepare`"):
        model(input_ids=batch(0), labels=batch(0))


def test_adapter_added_after_the_split(ranks):
    ranks(2).run(add_adapter_late)


def test_an_argument_that_the_engine_would_drop():
    class Scaled(StackedExperts):
        def forward(self, x, index, weights, *, scale=1.0):
            return super().forward(x, index, weights) * scale

    experts = make_accelerator().prepare(Scaled(4))
    with pytest.raises(TypeError, match="further argument"):
        experts(torch.ones(1, 16), torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 2), scale=2.0)


def change_the_model_after_sharding():
    accelerator, model, _ = prepared({"kind": "qwen", "mode": "lora"})
    model.add_adapter("late", LoraConfig(target_modules=["v_proj"]))
    model.set_adapter("late")
    with pytest.raises(ValueError, match=r"v_proj\.lora_A\.late.* would not be averaged"):
        accelerator.prepare(make_optimizer(model))
    with pytest.raises(ValueError, match="earlier `prepare`"):
        accelerator.prepare(get_peft_model(model.unload(), lora_config("dense")))


def test_changes_after_sharding(ranks):
    ranks(2).run(change_the_model_after_sharding)


def test_unfreezing_16_bit_experts_late():
    accelerator, model = make_accelerator(mixed_precision="bf16"), build("qwen", "frozen", dtype=torch.bfloat16)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model.requires_grad_()(input_ids=batch(0), labels=batch(0)).loss)
    with pytest.raises(ValueError, match="fp32 masters"):
        optimizer.step()
