"""Say how much host and GPU memory a job with host experts needs, and the fastest settings that fit a machine."""

import argparse
import importlib.util
import re
import sys
from typing import Any

from accelerate_kt.cli.estimate.memory import DTYPES, MODES, OPTIMS, Job
from accelerate_kt.cli.estimate.plan import Machine, this_machine
from accelerate_kt.cli.estimate.report import report
from accelerate_kt.cli.estimate.shape import build, read_config, shape_of
from accelerate_kt.config.values import ACTIVATION_POLICY, EXPERTS_BY_LAYER, NUMBER, Kind, as_text, whole_number
from accelerate_kt.moe.trainable import require_known
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.quantization.registry import QUANTIZERS

_COUNTS = {
    "ranks": "processes, over all machines",
    "machines": "machines of this kind",
    "tokens": "tokens in one forward pass of one rank: its batch size times the sequence length",
    "lora_rank": "rank of the adapters",
    "kt_num_gpu_experts": "frozen experts of each layer that stay on each GPU",
}
_SWITCHES = {
    "gradient_checkpointing": "replay each layer in the backward pass",
    "offload_activations": "keep the checkpointed activations on the host. Implies --gradient_checkpointing",
    "chunked_loss": "compute the loss in chunks, as TRL and `accelerate_kt.chunk_loss` do",
    "reference_model": "hold a second, frozen copy of the model, as DPO and GRPO do without LoRA",
    "kt_offload_dense": "keep the dense part on the host",
    "frozen_dense": "with --mode full, train nothing but experts",
}
_UNITS = {"": 1e9, "g": 1e9, "gb": 1e9, "gib": 2**30, "t": 1e12, "tb": 1e12, "tib": 2**40, "mb": 1e6, "mib": 2**20}


def _size(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", text.lower())
    if not found or found[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but must be a size, such as 24, 24GB or 24GiB")
    return float(found[1]) * _UNITS[found[2]]


def _checked(kind: Kind, text: str) -> Any:
    try:
        return kind.checked(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    return _checked(whole_number(1), text)


def _retains(text: str) -> bool:
    return _checked(ACTIVATION_POLICY, text).get("cpu") == "retain"


def _choice(text: str) -> str:
    return as_text(_checked(EXPERTS_BY_LAYER, text))


def _share(text: str) -> float:
    if not 0 < (share := _checked(NUMBER, text)) <= 1:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but must be a fraction above 0 and at most 1")
    return share


def _parse(arguments: list[str]) -> dict[str, Any]:
    """Return the options that were given."""
    parser = argparse.ArgumentParser(
        prog="accelerate-kt estimate", description=__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("model", help="a name on the Hub, a folder, or a config.json. No weights are read.")
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=MODES,
        help="frozen: LoRA on all but the experts; lora: LoRA on the experts (default); full: every weight trains",
    )
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="as loaded (default: the checkpoint's)")
    for name, meaning in _COUNTS.items():
        parser.add_argument(f"--{name}", type=_count, metavar="N", help=f"{meaning} (default: {getattr(Job, name)})")
    parser.add_argument("--host_memory", type=_size, metavar="GB", help="of each machine (default: this one's)")
    parser.add_argument("--gpu_memory", type=_size, metavar="GB", help="of each GPU, or 0 (default: this machine's)")
    for name, meaning in _SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=meaning)
    parser.add_argument("--kt_expert_cache", metavar="FOLDER", help="map frozen experts from disk")
    parser.add_argument(
        "--kt_expert_weight_format",
        type=str.lower,
        choices=["bf16", *QUANTIZERS],
        help="of frozen experts (default: the checkpoint's)",
    )
    parser.add_argument("--kt_expert_device", type=str.lower, choices=["cpu", "gpu", "auto"], help="(default: cpu)")
    parser.add_argument(
        "--kt_activation_policy",
        dest="retains",
        type=_retains,
        metavar="JSON",
        help="""as for the launcher, such as '{"cpu": "retain"}'""",
    )
    parser.add_argument("--optim", type=str.lower, choices=OPTIMS, help="the script's optimizer (default: adamw)")
    parser.add_argument("--kt_expert_optimizer", type=str.lower, choices=["exact", "lean"], help="(default: exact)")
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument("--kt_trainable_experts", type=_choice, metavar="JSON", help="as for the launcher")
    chosen.add_argument("--trainable_share", type=_share, metavar="FRACTION", help="as for `busiest_experts`")
    options = vars(parser.parse_args(arguments))
    if options.get("kt_expert_optimizer") == "lean" and options.get("optim", Job.optim) != "adamw":
        parser.error("--kt_expert_optimizer lean carries out AdamW. Leave --optim out")
    trains_all = options.get("mode") == "full" and options.keys().isdisjoint(
        {"kt_trainable_experts", "trainable_share"}
    )
    if trains_all and (format := options.get("kt_expert_weight_format")) in QUANTIZERS:
        parser.error(f"{format} experts cannot be trained. Use --mode lora, or leave the format out")
    if trains_all and "kt_expert_cache" in options:
        parser.error("--kt_expert_cache holds only frozen experts. Use --mode lora, or leave it out")
    if options.get("ranks", Job.ranks) % (machines := options.get("machines", Job.machines)):
        parser.error(f"--ranks counts all machines, so it must be a multiple of --machines, which is {machines}")
    return options | ({"gradient_checkpointing": True} if "offload_activations" in options else {})


def main(arguments: list[str]) -> int:
    """Run `accelerate-kt estimate`, and return its exit status."""
    options = _parse(arguments)
    name, host, gpu = (options.pop(key, None) for key in ("model", "host_memory", "gpu_memory"))
    try:
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("It needs Transformers. Install accelerate-kt with its `transformers` extra.")
        importlib.import_module("transformers")
        require(Feature.ESTIMATE)
        shape = shape_of(build(read_config(name)))
        chosen = EXPERTS_BY_LAYER.read(options.get("kt_trainable_experts", {}))
        require_known(chosen, {layer.number: layer.count for layer in shape.experts})
    except (ValueError, ImportError) as error:
        print(f"accelerate-kt estimate: {error}", file=sys.stderr)
        return 1
    options.setdefault("dtype", next((key for key in DTYPES if DTYPES[key] == shape.saved_as), "fp32"))
    job, here = Job(**options), this_machine()
    gpus = here.gpus if gpu is None else (gpu,) * job.local_ranks if gpu else ()
    print(report(name, shape, job, Machine(here.host if host is None else host, gpus), fixed=options))
    return 0
