"""Tiny language models: stock Transformers families, and MoE blocks as people write them by hand."""

import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

VOCAB, WIDTH, INNER = 40, 16, 12


class StackedExperts(nn.Module):
    def __init__(self, count, transposed=False, activation=F.silu):
        super().__init__()
        self.transposed, self.activation = transposed, activation
        up, down = torch.randn(count, 2 * INNER, WIDTH) / 4, torch.randn(count, WIDTH, INNER) / 4
        self.gate_up_proj = nn.Parameter(up.mT.contiguous() if transposed else up)
        self.down_proj = nn.Parameter(down.mT.contiguous() if transposed else down)

    def forward(self, x, index, weights):
        up, down = (w if self.transposed else w.mT for w in (self.gate_up_proj, self.down_proj))
        gate, value = torch.einsum("th,tkhi->tki", x, up[index]).chunk(2, -1)
        return torch.einsum("tki,tkih,tk->th", self.activation(gate) * value, down[index], weights)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER, bias=False)
        self.w2 = nn.Linear(INNER, WIDTH)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, kind, count, reachable):
        super().__init__()
        self.reachable = reachable  # only the first experts are ever chosen
        self.router = nn.Linear(WIDTH, count, bias=False)
        if kind == "module_list":
            self.experts = nn.ModuleList(Mlp() for _ in range(count))
        else:
            self.experts = StackedExperts(count, kind == "transposed", F.gelu if kind == "transposed" else F.silu)
        self.shared_expert = Mlp()

    def forward(self, states):
        x = states.flatten(0, 1)
        weights, index = self.router(x).softmax(-1)[:, : self.reachable].topk(min(2, self.reachable))
        if isinstance(self.experts, nn.ModuleList):
            routed = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                token, place = torch.where(index == number)
                if len(token):  # as remote-code models do, so ranks call different experts
                    routed.index_add_(0, token, (expert(x[token]) * weights[token, place, None]).to(x.dtype))
        else:
            routed = self.experts(x, index, weights)
        return states + (routed + self.shared_expert(x)).view_as(states)


class HandWritten(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self, kind, count, reachable=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Block(kind, count, reachable or count) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB)
        self.register_buffer("offset", torch.randn(WIDTH))
        self.use_reentrant = None

    def forward(self, input_ids, labels):
        x = self.embed(input_ids) + self.offset.to(self.embed.weight.dtype)
        for layer in self.layers:
            if self.use_reentrant is None:
                x = layer(x)
            else:
                x = torch.utils.checkpoint.checkpoint(layer, x.requires_grad_(), use_reentrant=self.use_reentrant)
        logits = self.head(x).float()
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), "logits": logits}


def transformers_config(kind, experts):
    common = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    if kind == "dense":
        return transformers.LlamaConfig(**common, tie_word_embeddings=True)
    common |= {"num_experts_per_tok": 2}
    if kind == "granite":
        return transformers.GraniteMoeConfig(**common, num_local_experts=experts, tie_word_embeddings=True)
    if kind == "gpt_oss":
        return transformers.GptOssConfig(**common, num_local_experts=experts, head_dim=8)
    return transformers.Qwen2MoeConfig(
        **common, num_experts=experts, moe_intermediate_size=INNER, shared_expert_intermediate_size=INNER
    )


def build(kind="qwen", mode="full", experts=4, seed=0, dtype=torch.float32, checkpointing=None, reachable=None, **lora):
    """Build a tiny model whose experts are `full`, `lora` or `frozen`. The router trains in every mode."""
    torch.manual_seed(seed)
    if kind in ("grouped", "transposed", "module_list"):
        model = HandWritten(kind, experts, reachable)
        model.use_reentrant = {None: None, "reentrant": True, "non-reentrant": False}[checkpointing]
    else:
        config = transformers_config(kind, experts)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    model.to(dtype)
    if mode == "frozen":
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".experts." not in name)
    return with_lora(model, kind, **lora) if mode == "lora" else model


def lora_config(kind, **options):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    if kind == "module_list":
        targets = {"target_modules": ["w1", "w2", "router"]}
    elif kind in ("grouped", "transposed"):
        targets = {"target_modules": ["w1", "router"], "target_parameters": stacks}
    elif kind == "dense":
        targets = {"target_modules": ["q_proj"]}
    else:
        router = "mlp.gate.weight" if kind == "qwen" else "router.weight"
        targets = {"target_modules": ["q_proj"], "target_parameters": [*stacks, router]}
    # Random factors, because PEFT's zero B would hide every fault in A's gradient.
    return LoraConfig(**{"r": 3, "lora_alpha": 5, "init_lora_weights": False} | targets | options)


def with_lora(model, kind, **options):
    return get_peft_model(model, lora_config(kind, **options))
