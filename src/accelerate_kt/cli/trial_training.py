"""Trains a tiny MoE on this machine's devices with each `kt_expert_device`, and compares with plain PyTorch on the CPU.

`accelerate-kt doctor --train` runs it, alone and on two ranks. It prints one line for each case.
"""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from accelerate_kt.config.plugin import KTransformersPlugin
from accelerate_kt.kernels.build import library
from accelerate_kt.moe.summary import describe

STEPS, VOCABULARY, EXPERTS = 3, 64, 4


class Case(NamedTuple):
    """One way to train, and the relative error that its weight updates may have."""

    tuning: str
    precision: str
    top_k: int
    tolerance: float


# In 16 bits every token takes every expert, or rounding would route a few of them differently.
FULL, LORA = Case("full", "no", 2, 1e-3), Case("LoRA", "bf16", EXPERTS, 0.1)


class Result(NamedTuple):
    """The loss of each step, and how far each trainable weight has moved."""

    losses: list[float]
    updates: dict[str, Tensor]


def write_checkpoint(folder: str) -> None:
    """Save a tiny Qwen3-MoE with random weights, the same on every rank."""
    sizes: dict[str, Any] = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    heads: dict[str, Any] = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = Qwen3MoeConfig(vocab_size=VOCABULARY, num_experts=EXPERTS, **sizes, **heads)
    torch.manual_seed(0)
    # Not `save_pretrained`, which writes on rank 0 alone.
    save_file(AutoModelForCausalLM.from_config(config).state_dict(), f"{folder}/model.safetensors", {"format": "pt"})
    config.to_json_file(f"{folder}/config.json")


def load(folder: str, case: Case) -> nn.Module:
    """Load the tiny model with gradient checkpointing, and with LoRA if the case asks for it."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, num_experts_per_tok=case.top_k)
    model.gradient_checkpointing_enable()
    if case.tuning == "LoRA":
        torch.manual_seed(0)
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        lora = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
        model = get_peft_model(model, lora)
    return model


def trainable_weights(model: nn.Module) -> dict[str, Tensor]:
    """Copy each trainable weight, whole, to the host."""
    weights = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return {
        name: (w.full_tensor() if isinstance(w, DTensor) else w).to("cpu", copy=True) for name, w in weights.items()
    }


def train(model: nn.Module, accelerator: Accelerator | None = None) -> Result:
    """Take a few SGD steps, by default in plain PyTorch on the CPU.

    Every rank takes the whole batch, so the average over ranks is the plain gradient.
    """
    model.train()  # on the device, so that Transformers puts its kernels in
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    ids = torch.randint(VOCABULARY, (4, 16), generator=torch.Generator().manual_seed(0))
    backward: Callable[[Tensor], object] = Tensor.backward
    if accelerator is not None:
        optimizer, ids, backward = accelerator.prepare(optimizer), ids.to(accelerator.device), accelerator.backward
    start, losses = trainable_weights(model), []
    for _ in range(STEPS):
        backward(loss := model(input_ids=ids, labels=ids, use_cache=False).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Result(losses, {name: weight - start[name] for name, weight in trainable_weights(model).items()})


def check(folder: str, case: Case, expert_device: str, expected: Result) -> bool:
    """Train one case with KT, print its line, and return whether it matches `expected`."""
    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = KTransformersPlugin(enabled=True, kt_config={"kt_expert_device": expert_device})
    accelerator = Accelerator(kt_config=plugin, mixed_precision=case.precision)
    precision = "fp32" if case.precision == "no" else case.precision
    place = f"{accelerator.num_processes} x {accelerator.device.type}"
    label = f"{place}, experts {expert_device}, {case.tuning}, {precision}"
    try:
        model = accelerator.prepare(load(folder, case))
        result = train(model, accelerator)
    except Exception as error:
        print(f"{label:<40}FAILED: {type(error).__name__}", flush=True)
        if accelerator.num_processes > 1:
            raise  # the others may be waiting
        traceback.print_exc()
        return False
    errors = [(result.updates[name] - update).norm() / update.norm() for name, update in expected.updates.items()]
    worst = float(torch.stack(errors).max())
    is_right = worst <= case.tolerance and describe(model).expert_layers > 0
    losses = f"loss {result.losses[0]:.3f} to {result.losses[-1]:.3f} (PyTorch {expected.losses[-1]:.3f})"
    # Offline, only those that are cached. Transformers sets an instance's `forward` for each.
    kernels = sum(hasattr(type(part), "kernel_layer_name") and "forward" in vars(part) for part in model.modules())
    verdict = f"{'ok' if is_right else 'WRONG'}: {losses}, updates within {worst:.0e}, {kernels} Hub kernels"
    accelerator.print(f"{label:<40}{verdict}", flush=True)
    return is_right


def main() -> int:
    """Run every case, and return the exit status."""
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_KT_", "ACCELERATE_USE_KT"))]:
        del os.environ[name]  # such as int4, with which no result would match
    has_gpu = torch.cuda.is_available() or torch.xpu.is_available()
    lora = LORA._replace(precision="fp16") if torch.cuda.is_available() and not torch.cuda.is_bf16_supported() else LORA
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder)
        cases = (FULL, lora)
        expected = {case: train(load(folder, case)) for case in cases}
        devices = ("cpu", "gpu", "auto") if has_gpu else ("cpu", "auto")
        verdicts = [check(folder, case, device, expected[case]) for device in devices for case in cases]
    if torch.distributed.is_initialized():
        Accelerator().end_training()
    else:
        print(f"{'Host experts ran on':<40}{'the compiled kernel' if library() else 'torch, which is slower'}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
