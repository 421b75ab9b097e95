"""Whatever a library puts into an experts module for the GPU's sake, and whenever, the model trains as before."""

import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload, disk_offload, dispatch_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.qwen2_moe import modeling_qwen2_moe

import accelerate_kt
from accelerate_kt.kernels import bindings
from helpers.models import Block, build, with_lora
from helpers.training import (
    assert_matches,
    assert_placed,
    batch,
    make_accelerator,
    make_optimizer,
    train_plain,
    train_prepared,
)
from simulated_cuda import hub_kernels


def experts_of(model):
    found = [module for name, module in model.named_modules() if name.endswith("experts")]
    return [module.get_base_layer() if hasattr(module, "get_base_layer") else module for module in found]


def assert_trains_as(expected, model, accelerator=None, after_prepare=lambda model: None):
    accelerator = accelerator or make_accelerator(cpu=False)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    after_prepare(model)
    assert_matches([train_prepared(accelerator, model, optimizer)], train_plain(expected), tolerance=1e-4)
    assert_placed(model)
    return model


@pytest.fixture
def fused_calls(monkeypatch):
    """The engine asks this only for the fused SwiGLU."""
    calls, takes = [], bindings.supports_swiglu
    monkeypatch.setattr(bindings, "supports_swiglu", lambda gate_up: calls.append(len(gate_up)) or takes(gate_up))
    return calls


@pytest.mark.needs("kernels")
@pytest.mark.parametrize("device_map", [None, "auto", {"": 0}, {"model.layers": "cpu", "": 0}], ids=str)
@pytest.mark.parametrize(("activation", "kernel"), [("silu", "Silu"), ("gelu", "Gelu")])
def test_hub_kernels_stay_in_the_dense_part_alone(tmp_path, fused_calls, activation, kernel, device_map):
    build("qwen").save_pretrained(tmp_path)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, hidden_act=activation)
    expected, accelerator = load(experts_implementation="eager"), make_accelerator(cpu=False)
    model = assert_trains_as(expected, load(device_map=device_map), accelerator)
    for mode in (False, True):  # each change puts the kernels in again
        model.train(mode)
        hub_kernels.calls.clear()
        fused_calls.clear()
        logits = model(batch(0).cuda()).logits
        torch.testing.assert_close(logits.cpu(), expected(batch(0)).logits, rtol=1e-3, atol=1e-3)
        assert hub_kernels.calls["LigerRMSNorm"] == 5
        assert hub_kernels.calls[kernel] == 2 + 2  # each layer's shared expert, and one check of each replacement
        assert bool(fused_calls) == (activation == "silu")


def fused_forward(self, hidden_states, top_k_index, top_k_weights):
    hub_kernels.require_cuda("fused", hidden_states, self.gate_up_proj, self.down_proj)
    gate, up = torch.einsum("th,tkih->tki", hidden_states, self.gate_up_proj[top_k_index]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, self.down_proj[top_k_index], top_k_weights)


def ligers_forward(self, hidden_states, top_k_index, top_k_weights):
    pytest.fail("Liger's kernel was run")


ligers_forward.__module__, ligers_forward.__qualname__ = "liger_kernel.transformers.swiglu", "LigerExperts.forward"


@pytest.mark.parametrize("forward", [fused_forward, ligers_forward], ids=["unknown", "liger"])
def test_a_class_that_is_replaced_before_loading(tmp_path, monkeypatch, fused_calls, forward):
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
            self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * inner, width))
            self.down_proj = nn.Parameter(torch.empty(count, width, inner))

    Experts.forward = forward
    (expected := build("qwen")).save_pretrained(tmp_path)
    monkeypatch.setattr(modeling_qwen2_moe, "Qwen2MoeExperts", Experts)
    accelerator = make_accelerator(cpu=False)
    model = assert_trains_as(expected, AutoModelForCausalLM.from_pretrained(tmp_path), accelerator)
    assert {type(module) for module in experts_of(model)} == {Experts}
    assert len(fused_calls) >= 2 * 3


class GpuSiLU(nn.Module):
    def forward(self, x):
        hub_kernels.require_cuda("silu", x)
        return F.silu(x)


def gpu_mlp(self, x):
    return self.w2(GpuSiLU()(self.w1(x)) * self.w3(x))


def swap(kind, model):
    for experts in experts_of(model):
        if kind == "activation":
            experts.act_fn = GpuSiLU()
        elif kind == "mlp":
            for expert in experts:
                vars(expert)["forward"] = MethodType(gpu_mlp, expert)
        else:  # into the dictionary, as Liger does
            vars(experts)["forward"] = MethodType({"fused": fused_forward, "liger": ligers_forward}[kind], experts)


@pytest.mark.parametrize("is_late", [False, True], ids=["before_prepare", "after_prepare"])
@pytest.mark.parametrize("kind", ["activation", "fused", "liger", "mlp"])
def test_code_that_is_swapped_into_a_model(kind, is_late):
    options = {"kind": "module_list" if kind == "mlp" else "qwen", "mode": "lora", "checkpointing": "non-reentrant"}
    model, change = build(**options), functools.partial(swap, kind)
    if is_late:
        assert_trains_as(build(**options), model, after_prepare=change)
    else:
        change(model)
        assert_trains_as(build(**options), model)


@pytest.mark.parametrize("is_late", [False, True], ids=["before_prepare", "after_prepare"])
def test_a_replacement_that_computes_something_else_is_refused(is_late):
    model, accelerator = build("qwen"), make_accelerator(cpu=False)
    if is_late:
        accelerator.prepare(model)
    experts = experts_of(model)[1]
    experts.forward = lambda *args: 1.1 * fused_forward(experts, *args)
    with pytest.raises(ValueError, match=r"`model.layers.1.mlp.experts` .* does not compute"):
        model(batch(0).cuda()) if is_late else accelerator.prepare(model)


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_a_wrapper_around_the_engine_is_kept(kind):
    def doubled(model):
        for experts in experts_of(model):
            for module in experts if kind == "module_list" else [experts]:
                module.forward = functools.partial(lambda inner, *args: 2 * inner(*args), module.forward)
        return model

    assert_trains_as(doubled(build(kind, "full")), build(kind, "full"), after_prepare=doubled)


@pytest.mark.parametrize("kind", ["granite", "module_list"])
@pytest.mark.parametrize("offload", ["cpu", "disk", "layer"])
def test_offload_hooks_are_undone(tmp_path, kind, offload):
    model, gpu = build(kind), torch.device("cuda", 0)
    if offload == "layer":
        layer = next(name for name, _ in model.named_modules() if name.endswith("layers.1"))
        dispatch_model(model, {"": 0, layer: "cpu"})
    else:
        cpu_offload(model, gpu) if offload == "cpu" else disk_offload(model, tmp_path, gpu)
    accelerator = make_accelerator(cpu=False)
    model = accelerator.prepare(model)
    assert_trains_as(build(kind), model, accelerator)


@pytest.mark.parametrize("kind", ["qwen", "module_list"])
def test_offloading_a_prepared_model_leaves_the_experts_on_the_engine(kind):
    # Without LoRA on the router, which PEFT cannot offload.
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if kind == "qwen" else {}
    model, ids = make_accelerator(cpu=False).prepare(build(kind, "lora", **options)), batch(0)
    expected = build(kind, "lora", **options)(input_ids=ids, labels=ids)["logits"]
    cpu_offload(model, torch.device("cuda", 0))
    with torch.no_grad():
        actual = model(input_ids=ids.cuda(), labels=ids.cuda())["logits"].cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert accelerate_kt.describe(model).host_bytes > 0
    assert {p.device.type for name, p in model.named_parameters() if ".experts." in name} == {"cpu"}


@pytest.mark.parametrize("has_lora", [False, True])
def test_experts_that_are_bare_linear_layers(has_lora):
    def bare(accelerator=None):
        model = build("module_list")
        for block in filter(lambda module: isinstance(module, Block), list(model.modules())):
            block.experts = nn.ModuleList(nn.Linear(16, 16) for _ in block.experts)
        if accelerator is not None:
            accelerator.prepare_model(model)  # adapters then replace experts that the engine has taken over
        torch.manual_seed(1)
        return with_lora(model, "module_list", target_modules=r".*\.experts\.\d+") if has_lora else model

    accelerator = make_accelerator(cpu=False)
    assert_trains_as(bare(), bare(accelerator), accelerator)
