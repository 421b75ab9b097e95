"""Say how much host and GPU memory a job with host experts needs, and which choices fit this machine."""

import argparse
import importlib.util
import sys
from typing import Any

from accelerate_kt.cli.estimate.memory import DTYPES, MODES, Job
from accelerate_kt.cli.estimate.report import report, this_machine
from accelerate_kt.cli.estimate.shape import build, read_config, shape_of
from accelerate_kt.config.values import ACTIVATION_POLICY, Kind, whole_number
from accelerate_kt.patching.checks import require
from accelerate_kt.patching.requirements import Feature
from accelerate_kt.quantization.registry import QUANTIZERS

_COUNTS = {
    "ranks": "processes, over all machines",
    "machines": "machines like this one",
    "tokens": "tokens in one forward pass of one rank: its batch size times the sequence length",
    "lora_rank": "rank of the adapters",
}


def _checked(kind: Kind, text: str) -> Any:
    try:
        return kind.checked(text, "it")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    return _checked(whole_number(1), text)


def _retains(text: str) -> bool:
    return _checked(ACTIVATION_POLICY, text).get("cpu") == "retain"


def _parse(arguments: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="accelerate-kt estimate", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a name on the Hub, a folder, or a config.json. No weights are read.")
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=MODES,
        default=Job.mode,
        help="frozen: LoRA on all but the experts; lora: LoRA on the experts (default); full: every weight trains",
    )
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="as loaded (default: the checkpoint's)")
    for name, meaning in _COUNTS.items():
        default = getattr(Job, name)
        parser.add_argument(
            f"--{name}", type=_count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--gradient_checkpointing", action="store_true", help="replay each layer in the backward pass")
    parser.add_argument(
        "--kt_expert_weight_format",
        type=str.lower,
        choices=["bf16", *QUANTIZERS],
        help="of frozen experts (default: the checkpoint's)",
    )
    parser.add_argument(
        "--kt_expert_device", type=str.lower, choices=["cpu", "gpu", "auto"], default="cpu", help="(default: cpu)"
    )
    parser.add_argument(
        "--kt_activation_policy",
        dest="retains",
        type=_retains,
        default=False,
        metavar="JSON",
        help="""as for the launcher, such as '{"cpu": "retain"}'""",
    )
    options = parser.parse_args(arguments)
    if options.mode == "full" and options.kt_expert_weight_format in QUANTIZERS:
        parser.error(
            f"{options.kt_expert_weight_format} experts cannot be trained. Use --mode lora, or leave the format out"
        )
    if options.ranks % options.machines:
        parser.error(
            f"--ranks counts all machines, so it must be a multiple of --machines, which is {options.machines}"
        )
    return vars(options)


def main(arguments: list[str]) -> int:
    """Run `accelerate-kt estimate`, and return its exit status."""
    options = _parse(arguments)
    name = options.pop("model")
    try:
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("It needs Transformers. Install accelerate-kt with its `transformers` extra.")
        importlib.import_module("transformers")
        require(Feature.ESTIMATE)
        shape = shape_of(build(read_config(name)))
    except (ValueError, ImportError) as error:
        print(f"accelerate-kt estimate: {error}", file=sys.stderr)
        return 1
    options["dtype"] = options["dtype"] or next((key for key in DTYPES if DTYPES[key] == shape.saved_as), "fp32")
    print(report(name, shape, Job(**options), this_machine()))
    return 0
