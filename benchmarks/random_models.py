"""Write checkpoints of real shapes with random weights, without holding a whole model in memory."""

import json

import torch
import transformers
from safetensors.torch import save_file

OLMOE = transformers.OlmoeConfig(intermediate_size=1024, dtype="bfloat16", architectures=["OlmoeForCausalLM"])


def save_random(config, folder):
    """Write a shard for each layer, with a tensor for each expert and projection, as publishers store them."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shards = {}
    for name, parameter in model.named_parameters():
        shapes = shards.setdefault(name.split(".")[2] if ".layers." in name else "rest", {})
        if parameter.ndim < 3:
            shapes[name] = parameter.shape
            continue
        prefix, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        shape = torch.Size([parameter.shape[1] // len(parts), parameter.shape[2]])
        shapes |= {f"{prefix}.{expert}.{part}.weight": shape for expert in range(len(parameter)) for part in parts}
    torch.manual_seed(0)
    noise = (torch.randn(2 * max(s.numel() for shapes in shards.values() for s in shapes.values())) / 50).bfloat16()

    def weights(shape):
        start = int(torch.randint(len(noise) // 2, ()))
        return noise[start : start + shape.numel()].view(shape) + (len(shape) == 1)

    for shard, shapes in shards.items():
        save_file({name: weights(shape) for name, shape in shapes.items()}, folder / f"model-{shard}.safetensors")
    index = {name: f"model-{shard}.safetensors" for shard, shapes in shards.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    config.save_pretrained(folder)
