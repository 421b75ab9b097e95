"""`ignored_modules` and `fsdp_plan` as people write them, and what they match."""

import random
import re

import pytest
import torch
import yaml
from accelerate import FullyShardedDataParallelPlugin
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.fsdp_utils import get_parameters_from_modules
from accelerate.utils.launch import prepare_multi_gpu_env
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from accelerate_kt.fsdp2.settings import ignoring_modules
from accelerate_kt.utils.module_names import plain_name
from helpers.models import build

DOWN, NORM = r"model\.layers\.\d{1,2}\.mlp\.down_proj", r"model\.norm"
BOTH = {"model.layers.0.mlp.down_proj.weight", "model.layers.1.mlp.down_proj.weight", "model.norm.weight"}
PLAN = {"layers.*": "free_full_weight", "head": "keep_full_weight"}


def plugin(**options):
    return FullyShardedDataParallelPlugin(fsdp_version=2, **options)


def matched(plugin, model):
    found = get_parameters_from_modules(plugin.ignored_modules, model, None)
    return {plain_name(name) for name, parameter in model.named_parameters() if parameter in found}


@pytest.mark.parametrize(
    "written",
    [
        lambda model: f"{DOWN}|{NORM}",
        lambda model: f"{DOWN}, {NORM}",
        lambda model: [DOWN, NORM],
        lambda model: (re.compile(DOWN), model.model.norm),
        lambda model: [[layer.mlp.down_proj for layer in model.model.layers], NORM],
        lambda model: (entry for entry in (DOWN, model.model.norm)),
    ],
)
def test_forms_in_python(written):
    model = build("dense")
    given = plugin(ignored_modules=written(model))
    assert matched(given, model) == matched(given, model) == BOTH
    with ignoring_modules(given, model):  # as FSDP1 gets them
        assert set(given.ignored_modules) == {model.get_submodule(name.removesuffix(".weight")) for name in BOTH}


@pytest.mark.parametrize("text", ["", " ", "[]"])
def test_an_empty_variable_ignores_nothing(monkeypatch, text):
    monkeypatch.setenv("FSDP_IGNORED_MODULES", text)
    assert plugin().ignored_modules is None


def launched(folder, monkeypatch, *flags, **keys):
    """The plugin that a script would get."""
    config = {"distributed_type": "FSDP", "num_processes": 2, "fsdp_config": {"fsdp_version": 2} | keys}
    (folder / "launch.yaml").write_text(yaml.safe_dump(config))
    args = launch_command_parser().parse_args(["--config_file", str(folder / "launch.yaml"), *flags, "train.py"])
    for name, value in prepare_multi_gpu_env(_validate_launch_command(args)[0]).items():
        monkeypatch.setenv(name, value)
    return FullyShardedDataParallelPlugin()


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ((), {"fsdp_ignored_modules": [DOWN, NORM]}),
        ((), {"ignored_modules": f"{DOWN}|{NORM}"}),
        (("--fsdp_ignored_modules", f"{DOWN},{NORM}"), {"fsdp_ignored_modules": "lm_head"}),
        (("--fsdp_ignored_modules", DOWN, "--fsdp-ignored-modules", NORM), {}),
        (("--fsdp_ignored_modules", f'["{DOWN}", "{NORM}"]'), {}),
    ],
)
def test_forms_at_launch(tmp_path, monkeypatch, flags, keys):
    assert matched(launched(tmp_path, monkeypatch, *flags, **keys), build("dense")) == BOTH


@pytest.mark.parametrize(
    ("flags", "keys"),
    [((), {"fsdp_plan": PLAN}), (("--fsdp_plan", "{layers.*: FREE_FULL_WEIGHT, head: keep_full_weight}"), {})],
)
def test_a_plan_at_launch(tmp_path, monkeypatch, flags, keys):
    assert launched(tmp_path, monkeypatch, *flags, **keys).fsdp_plan == PLAN


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("ignored_modules", "*.mlp(", r"`ignored_modules` has `\*\.mlp\(`, which is not a regular expression"),
        ("ignored_modules", '["a", b]', "`ignored_modules` .* not a list of quoted patterns"),
        ("ignored_modules", [3], "`ignored_modules` takes .* not int"),
        ("fsdp_plan", {"head": "keep"}, "`fsdp_plan` gives `head` the unknown style `keep`"),
        ("fsdp_plan", "layers.*", "`fsdp_plan` is 'layers.\\*', but must be a mapping"),
    ],
)
def test_bad_values_fail_before_any_model_or_process(tmp_path, monkeypatch, setting, value, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plugin(**{setting: value})
    with pytest.raises((ValueError, TypeError), match=message):
        launched(tmp_path, monkeypatch, **{setting: value})


def test_entries_that_match_nothing_are_reported(announced):
    assert matched(plugin(ignored_modules=["down_proj", NORM]), build("dense")) == {"model.norm.weight"}
    (message,) = announced()
    assert re.search(r"`down_proj`, which matches no.*nearest.*model\.layers\.0\.mlp\.down_proj", message)


@pytest.mark.parametrize("seed", range(8))
def test_wrappers_never_change_what_a_name_matches(seed):
    chance, model = random.Random(seed), build("dense", "lora")
    path = chance.choice([path for path, m in model.named_modules() if re.search(r"\d\.\w+(\.\w+_proj)?$", path)])
    expected = set(model.get_submodule(path).parameters())
    layers = model.get_submodule("base_model.model.model.layers")
    for parent, name in [*((layer, "mlp") for layer in layers), (layers, "0"), (layers, "1")]:
        for wrap in chance.sample([checkpoint_wrapper, torch.compile], chance.randint(0, 2)):
            parent.register_module(name, wrap(parent._modules[name]))
    model = torch.compile(model) if seed % 2 else model
    for name in (path, path.removeprefix("base_model.model.")):
        assert get_parameters_from_modules(re.escape(name), model, None) == expected
