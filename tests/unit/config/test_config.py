"""The plugin, `accelerate config` and `accelerate env`."""

import dataclasses
import inspect
import io
import pickle
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import yaml
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.commands.env import env_command
from accelerate.state import AcceleratorState
from accelerate.utils import KTransformersPlugin
from accelerate.utils.dataclasses import KTransformersPlugin as WhereKtKernelLooks

import accelerate_kt
from accelerate_kt.cli.config import ask_for_kt_config
from helpers.commands import ROOT, run


def test_fields_and_defaults():
    assert KTransformersPlugin is WhereKtKernelLooks is accelerate_kt.KTransformersPlugin
    assert list(dataclasses.asdict(KTransformersPlugin()).items()) == [
        ("enabled", False),
        ("kt_config", None),
        ("bypass_device_map_check", True),
        ("skip_device_placement", True),
        ("allowed_distributed_types", (DistributedType.NO, DistributedType.FSDP)),
        ("require_single_process", False),
    ]


def test_variables_give_the_defaults(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_KT", "Yes")
    monkeypatch.setenv("ACCELERATE_KT_BYPASS_DEVICE_MAP", "0")
    monkeypatch.setenv("ACCELERATE_KT_SKIP_DEVICE_PLACEMENT", "false")
    plugin = Accelerator().state.kt_config
    assert (plugin.enabled, plugin.bypass_device_map_check, plugin.skip_device_placement) == (True, False, False)
    assert not KTransformersPlugin(enabled=False).enabled
    monkeypatch.setenv("ACCELERATE_USE_KT", "maybe")
    with pytest.raises(ValueError, match="ACCELERATE_USE_KT is 'maybe', but must be true or false"):
        KTransformersPlugin()


def test_the_state_carries_the_plugin():
    assert Accelerator().state.kt_config is None
    settings = {"kt_wrap_fn": print}
    plugin = KTransformersPlugin(enabled=True, kt_config=settings)
    assert Accelerator(kt_config=plugin).state.kt_config is plugin
    assert Accelerator().state.kt_config is AcceleratorState().kt_config is plugin
    assert plugin.kt_config is settings
    assert b"accelerate_kt" not in pickle.dumps(PartialState())  # training_args.bin must load without us
    assert Accelerator(kt_config=KTransformersPlugin(enabled=False)).state.kt_config is None
    assert AcceleratorState(kt_config=plugin).kt_config is plugin


def test_kt_config_shows_in_the_signature_and_shifts_no_argument():
    parameters = inspect.signature(Accelerator).parameters
    upstream = list(inspect.signature(Accelerator.__init__.__wrapped__).parameters)[1:]
    assert list(parameters) == [*upstream, "kt_config"]
    assert parameters["kt_config"].kind is inspect.Parameter.KEYWORD_ONLY
    with pytest.raises(TypeError, match="must be a KTransformersPlugin, not dict"):
        Accelerator(kt_config={"enabled": True})


@pytest.mark.parametrize(
    ("options", "distributed_type", "is_fsdp2", "processes", "message"),
    [
        ({}, "MULTI_GPU", False, 2, "MULTI_GPU"),
        ({}, "FSDP", False, 2, "FSDP1"),
        ({}, "DEEPSPEED", False, 1, "DEEPSPEED"),
        ({"require_single_process": True}, "FSDP", True, 2, "require_single_process"),
        ({"allowed_distributed_types": (DistributedType.FSDP,)}, "NO", False, 1, "allowed_distributed_types"),
    ],
)
def test_refused_setups(options, distributed_type, is_fsdp2, processes, message):
    with pytest.raises(ValueError, match=message):
        KTransformersPlugin(enabled=True, **options).validate_distributed_setup(
            DistributedType(distributed_type), is_fsdp2=is_fsdp2, num_processes=processes
        )


def test_allowed_types_can_only_be_narrowed():
    with pytest.raises(ValueError, match="only NO and FSDP"):
        KTransformersPlugin(allowed_distributed_types=(DistributedType.MULTI_GPU,))


def test_env_shows_the_settings(capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_KT_NUM_THREADS", "7")
    env_command(Namespace(config_file=str(ROOT / "tests" / "data" / "legacy_kt_config.yaml")))
    ours = capsys.readouterr().out.split("`accelerate-kt` version: ")[1]
    assert all(line in ours for line in ("enabled: true", "kt_num_threads: 7", "kt_lora_rank: 8"))


def test_answers_for_upstreams_questions_alone_leave_kt_off(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    assert ask_for_kt_config("NO") is None


def test_config_asks_about_kt(tmp_path):
    # This machine; not distributed; on CPU; then the default for the rest of upstream's questions.
    upstream_answers = ["0", "0", "yes", "", "", "0"]
    file = tmp_path / "launch.yaml"
    accelerate = Path(sys.executable).with_name("accelerate")
    script = "import accelerate.commands.menu.selection_menu as m; m.in_colab = True; import runpy; "
    script += f"runpy.run_path({str(accelerate)!r}, run_name='__main__')"  # numbered menus need no terminal
    run(
        sys.executable,
        "-c",
        script,
        "config",
        "--config_file",
        file,
        stdin="\n".join([*upstream_answers, "yes", "many", "6", ""]) + "\n",
    )
    assert yaml.safe_load(file.read_text()).get("kt_config") == {"enabled": True, "kt_num_threads": 6}
