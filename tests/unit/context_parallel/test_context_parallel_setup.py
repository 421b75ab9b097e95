"""How a context parallel job comes to run under FSDP2."""

import re
import warnings

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands import launch as launcher
from accelerate.utils import prepare_multi_gpu_env
from peft import PeftModel
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM

from helpers.commands import ROOT, launch
from helpers.context_parallel import assert_refused, fit, make_accelerator, make_model, refusal
from helpers.tokenizer import tiny_tokenizer
from helpers.training import assert_matches


def start(fsdp1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            plugin = fsdp1 and FullyShardedDataParallelPlugin(1, **fsdp1)
            accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=2), fsdp_plugin=plugin)
    model, plugin = make_model(), accelerator.state.fsdp_plugin
    record = fit(model, accelerator)
    settings = {
        "wraps layers": all(isinstance(layer, FSDPModule) for layer in model.model.layers),
        "layout": plugin.state_dict_type.name,
        "reshards": plugin.reshard_after_forward,
        "offload": type(plugin.cpu_offload).__name__,
        "reduces in": getattr(plugin.mixed_precision_policy, "reduce_dtype", None),
    }
    return record, settings, [str(warning.message) for warning in caught if "FSDP" in str(warning.message)]


FSDP1 = {
    "sharding_strategy": "SHARD_GRAD_OP",
    "auto_wrap_policy": "transformer_based_wrap",
    "state_dict_type": "SHARDED_STATE_DICT",
    "mixed_precision_policy": "fp32",
    "cpu_offload": True,
    "forward_prefetch": True,
}


@pytest.mark.parametrize(
    ("fsdp1", "words", "expected"),
    [
        (None, "switched on", (True, "FULL_STATE_DICT", True, "OffloadPolicy", None)),
        (FSDP1, "carried over", (True, "SHARDED_STATE_DICT", False, "CPUOffloadPolicy", torch.float32)),
    ],
)
def test_fsdp2_comes_with_one_warning(ranks, fsdp1, words, expected):
    records, (settings, _), (said, _) = zip(*ranks(2).run(start, fsdp1), strict=True)
    assert len(said) == 1 and words in said[0]
    assert tuple(settings.values()) == expected
    assert_matches(records, fit(make_model()))


def save_custom_model(folder):
    accelerator = make_accelerator()
    model = accelerator.prepare(make_model("custom"))
    accelerator.save_model(model, folder)
    accelerator.save_state(folder / "state")
    accelerator.load_state(folder / "state")


def test_a_custom_model_saves(ranks, tmp_path):
    ranks(2).run(save_custom_model, tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(make_model("custom").state_dict()))


def test_one_process_is_refused():
    assert_refused([refusal(Accelerator, parallelism_config=ParallelismConfig(cp_size=2))], "--num_processes")


def job_variables(*flags):
    args = launcher.launch_command_parser().parse_args(["--num_processes=2", *flags, "train.py"])
    args = launcher._validate_launch_command(args)[0]
    assert args.use_fsdp and not args.cpu
    return prepare_multi_gpu_env(args)


CP = "--parallelism_config_cp_size=2"
FILE = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
fsdp_config: {fsdp_version: 1, fsdp_reshard_after_forward: SHARD_GRAD_OP}
parallelism_config: {parallelism_config_cp_size: 2}
"""


@pytest.mark.parametrize(
    ("flags", "words", "reshards"),
    [
        ([CP], "switched on", "true"),
        ([CP, "--use_parallelism_config", "--cpu"], "switched on", "true"),
        ([CP, "--use_kt"], "switched on", "true"),
        ([CP, "--use_fsdp", "--fsdp_sharding_strategy=2"], "carried over", "false"),
        (["--config_file=launch.yaml"], "carried over", "false"),
        ([CP, "--use_parallelism_config", "--use_fsdp", "--fsdp_version=2", "--cpu"], None, "true"),
    ],
)
def test_launch_flags(tmp_path, monkeypatch, announced, flags, words, reshards):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "default_config_file", "none.yaml")
    (tmp_path / "launch.yaml").write_text(FILE)
    variables = job_variables(*flags)
    names = "FSDP_VERSION", "ACCELERATE_USE_PARALLELISM_CONFIG", "PARALLELISM_CONFIG_CP_SIZE"
    assert [variables[name] for name in (*names, "FSDP_RESHARD_AFTER_FORWARD")] == ["2", "true", "2", reshards]
    assert [words in message for message in announced()] == [True] * bool(words)


@pytest.mark.commands
def test_the_example(tmp_path):
    make_model("granite", config={"max_position_embeddings": 512}).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    script = ROOT / "examples" / "context_parallel.py"
    result = launch(tmp_path, "--num_processes=2", CP, script, "model", "adapter")
    assert len(re.findall(r"loss \d.*256 of 512 tokens", result.stdout)) == 4
    assert result.stderr.count("FSDP2 is switched on") == 1
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "adapter")
    assert [bool(p.any()) for name, p in model.named_parameters() if "lora_B" in name] == [True] * 4
