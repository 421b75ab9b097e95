"""Tiny base models on disk, adapters for them, and running `accelerate-kt export` in this process."""

import json
import warnings

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from accelerate_kt.cli.export.command import main
from helpers.models import VOCAB

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = {
    "qwen": "mlp.gate.weight",
    "mixtral": "mlp.gate.weight",
    "granite": "router.weight",
    "gpt_oss": "router.weight",
}
IDS = torch.arange(36).view(3, 12) % VOCAB
WIDTH, INNER, EXPERTS = 32, 96, 12  # no matrix is square, and experts 10 and 11 sort before 2 as text


def save_base(folder, kind, seed=0, dtype=torch.float32, shard="100KB", **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 3, "initializer_range": 0.1}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    name, own = {
        "qwen": (
            "qwen2_moe",
            {"num_experts": EXPERTS, "moe_intermediate_size": INNER, "shared_expert_intermediate_size": 48},
        ),
        "mixtral": ("mixtral", {"num_local_experts": EXPERTS}),
        "granite": ("granitemoe", {"num_local_experts": EXPERTS, "tie_word_embeddings": True}),
        "gpt_oss": ("gpt_oss", {"num_local_experts": EXPERTS, "head_dim": 8}),
    }[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **sizes | own | changes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def load(folder, dtype=torch.float32):
    """By stock Transformers, which must find every tensor and no other."""
    options = {"dtype": dtype, "experts_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model.eval()


def with_adapter(model, name="default", **settings):
    """As if it had trained: everything trainable has moved."""
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": []} | settings), name)
    return trained(model)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 20)
    return model.eval()


def everywhere(kind):
    return {"target_modules": ["q_proj", "o_proj"], "target_parameters": [*STACKS, ROUTERS[kind]]}


def saved(model, folder):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_same_logits(model, wanted):
    torch.testing.assert_close(model(input_ids=IDS).logits, wanted(input_ids=IDS).logits, atol=1e-4, rtol=1e-4)


def export(source, output, *options):
    assert main([str(argument) for argument in (source, output, *options)]) == 0
    return output


def refusal(capsys, source, *options):
    """The message. Nothing may be left behind."""
    before = set(source.parent.iterdir())
    capsys.readouterr()
    assert main([str(argument) for argument in (source, source.parent / "refused", *options)]) == 1
    assert set(source.parent.iterdir()) == before
    return capsys.readouterr().err


def tensors_of(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes), "utf-8")


def edit_tensors(path, change):
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})


class ExpertList(nn.ModuleList):
    """A stock model's experts as remote code has them: a module for each, named as in the files."""

    def __init__(self, stacked):
        super().__init__(nn.Module() for _ in stacked.down_proj)
        for expert, gate_up, down in zip(self, stacked.gate_up_proj, stacked.down_proj, strict=True):
            for name, weight in zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True):
                expert.add_module(name, nn.Linear(*weight.shape[::-1], bias=False))
                expert.get_submodule(name).weight = nn.Parameter(weight.detach().clone())

    def forward(self, x, index, weights):
        each = torch.stack([e.down_proj(nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1)
        return (each[torch.arange(len(x))[:, None], index] * weights[..., None]).sum(1)


def with_module_list_experts(model):
    for layer in model.model.layers:
        layer.mlp.experts = ExpertList(layer.mlp.experts)
    model.config.model_type = "remote_moe"  # or PEFT would take the experts for grouped ones
    return model
