"""Tiny checkpoints, plain and quantized, each with a plain model that holds the same weights."""

import json
import os

import torch
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from accelerate_kt.patches.transformers.loading import patch_loading_once_imported
from accelerate_kt.quantization.registry import QUANTIZERS
from helpers.formats import SETTINGS, quantized
from helpers.models import transformers_config, with_lora
from helpers.training import make_accelerator, make_optimizer, train_prepared


def save_checkpoint(folder, kind="qwen", method=None, experts=5, seed=0, dtype=torch.bfloat16):
    """Save a sharded checkpoint, and beside it `plain`, with the weights as the publisher's code dequantizes them."""
    config = transformers_config(kind, experts)
    config.hidden_size, config.intermediate_size = 64, 32
    config.moe_intermediate_size = config.shared_expert_intermediate_size = 32
    config.initializer_range = 0.1
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name in ("stored", "plain"):
        model.save_pretrained(folder / name, max_shard_size="100KB")
    if method is None:
        return folder / "stored"
    index = {}
    for file in sorted((folder / "stored").glob("*.safetensors")):
        stored, plain = {}, {}
        for name, tensor in load_file(file).items():
            is_dense = method == "fp8" and name.endswith("q_proj.weight")
            is_quantized = is_dense or (".experts." in name and not name.endswith("bias"))
            parts, plain[name] = quantized(method, name, tensor) if is_quantized else ({name: tensor}, tensor)
            if method == "fp8" and is_quantized:  # asked for fp32, Transformers does not round the product
                scales = parts[f"{name}_scale_inv"].repeat_interleave(8, 0).repeat_interleave(16, 1)
                plain[name] = parts[name].float() * scales
            stored |= parts
        for name, tensors in (("stored", stored), ("plain", plain)):
            save_file({key: t.contiguous().clone() for key, t in tensors.items()}, folder / name / f"new-{file.name}")
            (folder / name / f"new-{file.name}").replace(folder / name / file.name)
        index |= dict.fromkeys(stored, file.name)
    edit_json(folder / "stored" / "model.safetensors.index.json", weight_map=index)
    edit_json(folder / "stored" / "config.json", quantization_config=SETTINGS[method])
    return folder / "stored"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, **options):
    options = {"dtype": torch.float32, "experts_implementation": "eager"} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def plain_model(checkpoint, expert_format=None):
    """Load the reference model that was saved beside `checkpoint`. Call it with KT off."""
    model = load(checkpoint.with_name("plain"))
    return rounded_to(model, expert_format)


def rounded_to(model, format):
    for name, parameter in model.named_parameters() if format else ():
        if ".experts." in name and not name.endswith("bias") and "lora_" not in name:
            narrow = (
                QUANTIZERS[format].quantize(parameter.data).dequantize(torch.float32) if format in QUANTIZERS else None
            )
            parameter.data = parameter.data.bfloat16().float() if narrow is None else narrow.contiguous()
    return model


def for_mode(model, kind, mode):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(mode == "full" or ".experts." not in name)
    return with_lora(model, kind) if mode == "lora" else model


def launched(format=None):
    os.environ["ACCELERATE_USE_KT"] = "true"
    patch_loading_once_imported()  # as the startup hook would have, had the variable been set then
    if format:
        os.environ["ACCELERATE_KT_EXPERT_WEIGHT_FORMAT"] = format


def load_and_prepare(checkpoint, kind, mode="lora", format=None, loader=load, **options) -> tuple[Accelerator, ...]:
    launched(format)
    model = for_mode(loader(checkpoint), kind, mode)
    accelerator = make_accelerator(**options)
    return accelerator, *accelerator.prepare(model, make_optimizer(model))


def load_and_train(*args, **kwargs):
    from accelerate_kt import describe

    accelerator, model, optimizer = load_and_prepare(*args, **kwargs)
    return train_prepared(accelerator, model, optimizer), describe(model)
