"""Compare the ways of fully fine-tuning Granite's first 8 layers: how they learn, their speed and their memory."""

import argparse
import json
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import granite
from accelerate_kt import KTransformersPlugin
from accelerate_kt.cli.estimate.memory import Job
from accelerate_kt.kernels.adamw import BLOCK, Adam, Moments, adamw_step
from on_ranks import on_ranks
from training import Run, make_optimizer, measure

ROOT = Path(__file__).parents[1]
LAYERS, STEPS, EVERY, TOKENS, HELD_OUT = 8, 60, 15, 128, 8
SETTINGS = ("exact", "lean", "plain bf16")
QUARTER = json.dumps({layer: list(range(0, 32, 4)) for layer in range(LAYERS)})
JOBS = {
    "AdamW, `exact`": {},
    "AdamW, `lean`": {"kt_expert_optimizer": "lean"},
    "8-bit AdamW": {"optim": "adamw_8bit"},
    "Adafactor": {"optim": "adafactor"},
    "Adagrad": {"optim": "adagrad"},
    "A quarter of the experts": {"kt_trainable_experts": QUARTER},
    "A quarter of the experts, `lean`": {"kt_trainable_experts": QUARTER, "kt_expert_optimizer": "lean"},
    "A quarter of the experts, LoRA": {"kt_trainable_experts": QUARTER, "mode": "lora", "lora_rank": 64},
}


def texts():
    """Return training and held-out rows of the language reference that comes with Python. They share no page."""
    tokenizer, pages = AutoTokenizer.from_pretrained(granite.MODEL), sorted(set(topics.values()))
    generator = torch.Generator().manual_seed(0)

    def rows(pages, count):
        ids = torch.tensor(tokenizer("\n".join(pages)).input_ids)
        whole = ids[: len(ids) // TOKENS * TOKENS].view(-1, 1, TOKENS)
        return whole[torch.randperm(len(whole), generator=generator)[:count]]

    return rows([page for index, page in enumerate(pages) if index % 8], STEPS), rows(pages[::8], HELD_OUT)


def keep_in_bf16(optimizer, *_):
    """Round the weights and moments to the nearest bf16, which is all that plain bf16 training keeps of a step."""
    for parameter, state in optimizer.state.items():
        for tensor in (parameter.data, state["exp_avg"], state["exp_avg_sq"]):
            for part in tensor.view(-1).split(2**18):
                part.copy_(part.bfloat16())


def curve(setting, trains_dense):
    """Return the held-out loss, before training and every few steps. All compute in fp32, which any CPU does well."""
    logging.set_verbosity_error()
    torch.set_num_threads(2)
    is_plain, (training, held_out) = setting == "plain bf16", texts()
    settings = {"kt_expert_optimizer": "exact" if is_plain else setting}
    accelerator = Accelerator(cpu=True, kt_config=KTransformersPlugin(True, settings))
    config = Run(Job(), LAYERS).config
    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, config=config, dtype=torch.float32).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains_dense or ".experts." in name)
    optimizer, losses = make_optimizer("adamw", [p for p in model.parameters() if p.requires_grad]), []
    if is_plain:
        optimizer.register_step_post_hook(keep_in_bf16)
    model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(STEPS + 1):
        if step % EVERY == 0:
            with torch.no_grad():
                losses.append(model(input_ids=held_out[:, 0], labels=held_out[:, 0]).loss.item())
        if step < STEPS:
            granite.step(model, optimizer, training[step], accelerator)
    return losses


def learning():
    from matplotlib import pyplot
    from PIL import Image

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained", sharey=True)
    for axes, (title, trains_dense) in zip(
        panels, {"All weights train": True, "Only experts": False}.items(), strict=True
    ):
        curves = {setting: on_ranks(1, curve, setting, trains_dense)[0] for setting in SETTINGS}
        for (setting, losses), style in zip(curves.items(), ("-o", "--x", ":s"), strict=True):
            share = (losses[0] - losses[-1]) / (curves["exact"][0] - curves["exact"][-1])
            print(f"{title}, {setting}: {losses[0]:.3f} to {losses[-1]:.3f}, {share:.1%} of exact's fall", flush=True)
            axes.plot(range(0, STEPS + 1, EVERY), losses, style, label=setting)
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Held-out loss")
    panels[0].legend()
    figure.savefig(file := ROOT / "docs" / "full-fine-tuning.png", dpi=80)
    Image.open(file).quantize(64).save(file, optimize=True)


def costs():
    print("| Job | Step | Peak memory | Estimate |\n|---|---|---|---|")
    for name, settings in JOBS.items():
        run = Run(Job(**{"mode": "full", "tokens": 256} | settings), LAYERS, steps=3 if "AdamW, " in name else 1)
        own, estimated = measure(run), run.estimated()
        print(
            f"| {name} | {own.seconds:.1f} s | {own.peak / 1e9:.1f} GB | {estimated / own.peak - 1:+.0%} |", flush=True
        )


def kernel():
    """Time the optimizers' steps alone, in turns, on one stack of Granite's size."""
    sys.path.append(str(ROOT / ".venv-torchao"))
    from torchao.optim import AdamW8bit

    shape = 32, 1024 * 1024
    weights, grads, exact = (torch.randn(shape).to(dtype) for dtype in (torch.bfloat16, torch.bfloat16, torch.float32))
    codes = (torch.zeros(shape, dtype=dtype) for dtype in (torch.int8, torch.uint8))
    moments = Moments(*codes, torch.zeros(shape[0], shape[1] // BLOCK, 2, dtype=torch.bfloat16))
    theirs = weights.clone()
    exact.grad, theirs.grad = grads.float(), grads
    steps = {
        "lean": lambda: adamw_step(weights, grads, moments, Adam.at(1, 1e-5, (0.9, 0.999), 1e-8, 0.01), 0),
        "torch's fused AdamW in fp32": torch.optim.AdamW([exact], fused=True).step,
        "torchao's 8-bit AdamW, compiled": AdamW8bit([theirs], bf16_stochastic_round=True).step,
    }
    times = {name: [] for name in steps}
    for name, step in [*steps.items()] * 4:
        start = time.perf_counter()
        step()
        times[name].append(time.perf_counter() - start)
    for name in steps:
        print(f"{name}: {min(times[name]) * 1e3:.0f} ms, {min(times[name]) / min(times['lean']):.1f} times lean's")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kernel, costs, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
