"""Every MoE family in the installed Transformers matches plain PyTorch, or is refused by name.

`make test` runs one family of each shape. `make test-families` runs all of them, on one rank and on two.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import accelerate_kt
from helpers.families import FAMILIES, is_on_common_interface, loss_of, tiny_model
from helpers.training import gradients, make_accelerator, make_optimizer, relative_error

SPREAD = {
    *("aria", "deepseek_v3", "deepseek_v4", "ergo", "gpt_oss", "longcat_flash", "mixtral", "muse_spark"),
    *("nemotron_h", "qwen3_moe", "switch_transformers", "dbrx", "jetmoe", "llama4"),
}
NO_FP64 = {"inkling2", "inkling2_loop", "switch_transformers"}  # their own code needs fp32
NO_FSDP2 = {"vitpose_backbone"}  # upstream's FSDP2 preparation asks for token embeddings
WHOLE_SWEEP = bool(os.environ.get("ALL_FAMILIES"))


def documented(heading):
    page = (Path(__file__).parents[1] / "docs" / "families.md").read_text("utf-8")
    return set(re.findall(r"`(\w+)`", page.split(f"## {heading}\n")[1].split("\n## ")[0])) & set(FAMILIES)


def build(family, mode):
    # In fp64: some untrained families amplify fp32's rounding beyond any tolerance that would still find a fault.
    model = tiny_model(family).to(torch.float32 if family in NO_FP64 else torch.float64)
    if mode == "lora":
        names = [name for name, _ in model.named_parameters() if re.search(r"\.\w*experts\.", name)]
        stacks = sorted({".".join(name.split(".")[-2:]) for name in names if re.search(r"\.experts\.\w+_proj$", name)})
        linears = None if stacks else r".*\.experts\.(\d+|\w+\.w[io])"
        config = LoraConfig(r=2, target_modules=linears or [], target_parameters=stacks, init_lora_weights=False)
        model = get_peft_model(model, config).eval()
    return model


def train(model, optimizer, backward):
    """Every rank takes the whole batch, so the average over ranks is the plain gradient."""
    losses, first_grads = [], {}
    for step in range(3):
        loss = loss_of(model, step)
        backward(loss)
        first_grads = first_grads or gradients(model)
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, first_grads


def train_with_kt(family, mode):
    accelerator, model = make_accelerator(), build(family, mode)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    assert accelerate_kt.describe(model).mode == mode
    return *train(model, optimizer, accelerator.backward), accelerator.get_state_dict(model)


def selected(families):
    return sorted(families if WHOLE_SWEEP else families & SPREAD)


def test_the_docs_list_every_family_once():
    lists = [documented(heading) for heading in ("Match", "Refused")]
    assert sorted(family for listed in lists for family in listed) == sorted(FAMILIES)
    assert set(filter(is_on_common_interface, FAMILIES)) <= lists[0]


@pytest.mark.parametrize("mode", ["full", "lora"])
@pytest.mark.parametrize(
    ("family", "size"),
    [
        (family, size)
        for family in selected(documented("Match"))
        for size in ((1, 2) if WHOLE_SWEEP and family not in NO_FSDP2 else (1,))
    ],
)
def test_matches(ranks, family, mode, size):
    model = build(family, mode)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    losses, grads = train(model, make_optimizer(model), torch.Tensor.backward)

    results = ranks(size).run(train_with_kt, family, mode)
    torch.testing.assert_close(results[0][0], losses, rtol=1e-4, atol=0)
    actual = {name: grad for _, rank_grads, _ in results for name, grad in rank_grads.items()}
    unused = {name: torch.zeros_like(grad) for name, grad in actual.items()} if size > 1 else {}  # zeros under FSDP2
    torch.testing.assert_close(actual, unused | grads, rtol=1e-3, atol=1e-5)
    # Untrained experts have small gradients, which an absolute tolerance would not see.
    experts = {name: grad for name, grad in grads.items() if "experts." in name}
    assert relative_error(actual, experts) < 1e-4
    moves, expected = ({name: end[name] - start[name] for name in grads} for end in (results[0][2], model.state_dict()))
    assert relative_error(moves, expected) < 1e-2


@pytest.mark.parametrize("family", selected(documented("Refused")))
def test_refused_by_name(family):
    model = tiny_model(family)
    with pytest.raises(ValueError, match=f"no routed experts were found in {type(model).__name__}"):
        make_accelerator().prepare(model)
