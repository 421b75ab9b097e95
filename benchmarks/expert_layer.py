"""Time forward and backward of one MoE block of Qwen3-30B-A3B's shape with rank-8 LoRA, and print JSON.

kt-kernel needs an environment of its own, so this is a script that runs in either.
"""

import argparse
import cProfile
import json
import pstats
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from accelerate_kt.utils.host_memory import empty_on_host
from on_ranks import reset_peak, resident

HIDDEN, INTERMEDIATE, TOP_K, RANK = 2048, 768, 8, 8
WEIGHTS = 3 * HIDDEN * INTERMEDIATE  # of one expert
BYTES = {"bf16": 2, "int8": 1 + 4 / 128, "int4": 1 / 2 + 2 / 32, "nl4": 1 / 2 + 2 / 32}  # of one weight


def one_layer_model(experts, dtype):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INTERMEDIATE, "num_experts_per_tok": TOP_K}
    config = Qwen3MoeConfig(**sizes, num_experts=experts, num_hidden_layers=1, vocab_size=8, norm_topk_prob=True)
    config.architectures = ["Qwen3MoeForCausalLM"]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    torch.manual_seed(0)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-2:]) * 0.02)
    return model.requires_grad_(False)


def ours(model, weight_format):
    from accelerate import Accelerator
    from accelerate.utils import KTransformersPlugin
    from peft import LoraConfig, get_peft_model

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = get_peft_model(model, LoraConfig(r=RANK, target_modules=[], target_parameters=targets))
    plugin = KTransformersPlugin(enabled=True, kt_config={"kt_expert_weight_format": weight_format})
    Accelerator(cpu=True, kt_config=plugin).prepare(adapted)


def kt_kernel(model, tokens):
    from kt_kernel.sft import kt_adapt_peft_lora, wrap_moe_layers_with_kt_wrapper

    settings = {"kt_lora_rank": RANK, "kt_lora_alpha": RANK, "kt_train_mode": "lora", "kt_skip_expert_loading": False}
    settings |= {"kt_activation_policy": {"cpu": "retain", "gpu": "retain"}}
    settings |= {"kt_num_threads": torch.get_num_threads(), "kt_model_max_length": tokens}
    model._kt_wrappers = wrap_moe_layers_with_kt_wrapper(model, settings | {"kt_expert_weight_format": "bf16"})
    kt_adapt_peft_lora(model)


def seconds_for(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def gemm_rate(dtype):
    """Return the FLOP rate of a large square GEMM, in the faster of torch's two CPU libraries."""
    matrix = torch.randn(2048, 2048).to(dtype)
    backends = (
        lambda: matrix @ matrix.T,
        lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""),
    )
    return 2 * 2048**3 / min(statistics.median(seconds_for(backend) for _ in range(3)) for backend in backends)


def bandwidth():
    """Return the bytes a second that all threads read from memory, in the faster of two of torch's operations."""
    matrix = empty_on_host((2**16, 2**12), torch.float32).fill_(1)
    reads = matrix.sum, lambda: matrix @ matrix[0]
    return matrix.nbytes / min(statistics.median(seconds_for(read) for _ in range(3)) for read in reads)


def step(block, count, dtype):
    """Time a forward and a backward pass. For one token, time forward passes of the experts alone, as in generation."""
    if count == 1:
        return statistics.median(one_token(block, dtype) for _ in range(50))
    states, grad = torch.randn(2, 1, count, HIDDEN).to(dtype)  # so each step routes differently
    states.requires_grad_()
    seconds = seconds_for(lambda: block(states).backward(grad))
    block.zero_grad()
    return seconds


@torch.no_grad()
def one_token(block, dtype):
    _, weights, ids = block.gate(states := torch.randn(1, HIDDEN).to(dtype))
    return seconds_for(lambda: block.experts(states, ids, weights))


def share_in_gemms(block, count, dtype):
    """Return the share of a step's time in the kernel's GEMM calls, which also gather, dequantize and pack."""
    profile = cProfile.Profile(builtins=False)
    seconds = profile.runcall(step, block, count, dtype)
    functions = pstats.Stats(profile).stats.items()
    calls = [
        callers for (file, _, name), (*_, callers) in functions if (Path(file).stem, name) == ("bindings", "_call")
    ]
    gemms = ("grouped_gemm", "grouped_wgrad")
    inside = (own for callers in calls for (*_, name), (_, _, own, _) in callers.items() if name in gemms)
    return sum(inside) / seconds


def measure(engine, formats, dtype, tokens, experts, steps, is_profiled):
    """Time each format at each number of tokens. They take turns with the GEMM, since a shared machine drifts."""
    gemm_rate(dtype)
    before, blocks, figures = resident("VmRSS"), {}, []
    for weight_format in formats:
        model = one_layer_model(experts, dtype)
        kt_kernel(model, max(tokens)) if engine == "kt-kernel" else ours(model, weight_format)
        blocks[weight_format] = model.train().model.layers[0].mlp
    for count in tokens:
        times, rates = {weight_format: [] for weight_format in formats}, []
        reset_peak()
        for _ in range(1 + steps):
            for weight_format, block in blocks.items():
                times[weight_format].append(step(block, count, dtype))
            rates.append(gemm_rate(dtype))
        shared = {"tokens": count, "gemm": statistics.median(rates), "added": resident("VmHWM") - before}
        shared["bandwidth"], passes = bandwidth(), 1 if count == 1 else 2
        for weight_format in formats:
            seconds, work = statistics.median(times[weight_format][1:]), passes * 2 * count * TOP_K * WEIGHTS
            read = passes * min(experts, count * TOP_K) * WEIGHTS * BYTES[weight_format]
            own = {"format": weight_format, "seconds": seconds, "rate": work / seconds, "reading": read / seconds}
            figures.append(shared | own)
            if is_profiled and count == max(tokens):
                figures[-1]["share"] = statistics.median(
                    share_in_gemms(blocks[weight_format], count, dtype) for _ in range(3)
                )
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["ours", "kt-kernel"], default="ours")
    parser.add_argument("--formats", nargs="+", default=["bf16"])
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.bfloat16)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 4096])
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--profile", dest="is_profiled", action="store_true", help="at the most tokens")
    print(json.dumps(measure(**vars(parser.parse_args()))))
