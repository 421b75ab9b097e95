"""`accelerate launch`, from its flags and launch file to a finished job."""

import os
import sys

import pytest
import torch
import yaml
from accelerate import Accelerator
from accelerate.commands import launch as launcher

import accelerate_kt
from accelerate_kt.config.keys import ENABLED, KEYS
from helpers.commands import ROOT, run
from helpers.models import build
from helpers.ranks import free_port
from helpers.training import assert_matches, make_optimizer, train_plain, train_prepared

LEGACY = ROOT / "tests" / "data" / "legacy_kt_config.yaml"


def run_job(folder, *command, mode="full"):
    job = "--num_processes", 2, "--main_process_port", free_port(), "-m", "helpers.job", mode
    result = run(*command, *job, cwd=folder, HF_HOME=folder, CUDA_VISIBLE_DEVICES="", PYTHONPATH=ROOT / "tests")
    saved = [torch.load(file, weights_only=False) for file in sorted(folder.glob("rank*.pt"))]
    assert len(saved) == 2
    return [record for record, _ in saved], saved[0][1], result.stderr


@pytest.mark.commands
def test_fsdp2_without_a_gpu_is_one_sharded_job(tmp_path):
    records, facts, _ = run_job(tmp_path, "accelerate", "launch", "--use_fsdp", "--fsdp_version", 2)
    assert (facts["is_fsdp2"], facts["expert_layers"], facts["gloo_workers"]) == (True, 0, 1)
    assert_matches(records, train_plain(build("granite")))


@pytest.mark.commands
def test_use_kt_switches_fsdp2_on_and_says_so_when_run_as_a_module(tmp_path):
    flags = "--cpu", "--use_kt", "--kt-num-threads", 2, "--kt_backend", "AMXBF16"
    records, facts, log = run_job(tmp_path, sys.executable, "-m", "accelerate.commands.launch", *flags, mode="lora")
    assert (facts["is_fsdp2"], facts["expert_layers"], facts["threads"]) == (True, 2, 2)
    assert (tmp_path / "state" / "pytorch_model_fsdp.bin").is_file()
    for message in ("needs FSDP2, so it is switched on", "2 expert layers run on the CPU", "does not use kt_backend"):
        assert log.count(message) == 1
    assert_matches(records, train_plain(build("granite", "lora")))


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Returns how many processes a launch would start, and their new variables."""
    started = []
    monkeypatch.setattr(launcher, "default_config_file", str(tmp_path / "absent.yaml"))
    monkeypatch.setattr(
        launcher, "simple_launcher", lambda a: started.append((1, launcher.prepare_simple_launcher_cmd_env(a)[1]))
    )
    monkeypatch.setattr(
        launcher, "multi_gpu_launcher", lambda a: started.append((a.num_processes, launcher.prepare_multi_gpu_env(a)))
    )

    def plan(*flags, **launch_file):
        if launch_file:
            (tmp_path / "launch.yaml").write_text(yaml.safe_dump({"distributed_type": "NO"} | launch_file))
            flags = ("--config_file", tmp_path / "launch.yaml", *flags)
        before = dict(os.environ)
        launcher.launch_command(launcher.launch_command_parser().parse_args([*map(str, flags), "script.py"]))
        assert os.environ == before
        return started.pop()

    return plan


def kt_variables(planned):
    return {name: value for name, value in planned[1].items() if "_KT" in name}


def train_with(variables):
    os.environ.update(variables)
    accelerator = Accelerator()
    model = build("granite", "lora", seed=accelerator.process_index)
    model, optimizer = accelerator.prepare(model, make_optimizer(model))
    facts = accelerator.is_fsdp2, accelerate_kt.describe(model).expert_layers, torch.get_num_threads()
    torch.set_num_threads(1)  # as the next test expects of these ranks
    return facts, train_prepared(accelerator, model, optimizer).losses


def test_legacy_launch_file(plan, ranks):
    planned = plan("--config_file", LEGACY, "--main_process_port", free_port())
    assert kt_variables(planned) == {
        "ACCELERATE_USE_KT": "true",
        "ACCELERATE_KT_BACKEND": "AMXBF16",
        "ACCELERATE_KT_NUM_THREADS": "2",
        "ACCELERATE_KT_TP_ENABLED": "true",
        "ACCELERATE_KT_THREADPOOL_COUNT": "2",
        "ACCELERATE_KT_MAX_CACHE_DEPTH": "2",
        "ACCELERATE_KT_SHARE_BACKWARD_BB": "true",
        "ACCELERATE_KT_LORA_RANK": "8",
    }
    processes, variables = planned
    (facts, losses), _ = ranks(processes).run(train_with, dict(variables.items() - os.environ.items()))
    assert facts == (True, 2, 2)
    torch.testing.assert_close(losses, train_plain(build("granite", "lora")).losses, rtol=0.03, atol=0)


@pytest.mark.parametrize("key", [key for key in KEYS if key is not ENABLED], ids=lambda key: key.name)
def test_flag_file_and_variable_agree(plan, monkeypatch, key):
    for text in ("3", str(not key.default), "full", "persistent", "gpu", "lean", '{"cpu": "retain"}', '{"0": [1]}'):
        try:
            value = key.read(text, "")
            break
        except ValueError:
            continue
    from_flag = kt_variables(plan("--use_kt", f"--{key.option}", *[text] * (key.default is not False)))
    assert from_flag == kt_variables(plan(kt_config={key.name: value}))
    assert set(from_flag) == {"ACCELERATE_USE_KT", key.variable}
    monkeypatch.setenv(key.variable, from_flag[key.variable])
    assert key.from_environment() == value


def test_flag_beats_variable_beats_file(plan, monkeypatch):
    section = {"kt_num_threads": 1, "kt_lora_rank": 1, "kt_backend": "file", "kt_weight_path": None}
    monkeypatch.setenv("ACCELERATE_KT_NUM_THREADS", "2")
    monkeypatch.setenv("ACCELERATE_KT_LORA_RANK", "2")
    assert kt_variables(plan("--kt_num_threads", 3, kt_config=section)) == {
        "ACCELERATE_USE_KT": "true",
        "ACCELERATE_KT_NUM_THREADS": "3",
        "ACCELERATE_KT_LORA_RANK": "2",
        "ACCELERATE_KT_BACKEND": "file",
    }


def test_kt_stays_off(plan, announced):
    assert kt_variables(plan()) == kt_variables(plan(kt_config=None)) == {}
    assert kt_variables(plan(kt_config={"enabled": "No", "kt_num_threads": 2})) == {"ACCELERATE_USE_KT": "false"}
    assert not announced()
    plan("--kt_num_threads", 2)
    assert "Add --use_kt" in announced()[0]


@pytest.mark.parametrize(
    ("flags", "launch_file"),
    [
        (["--cpu", "--use_fsdp", "--fsdp_version", 2], {}),
        (["--cpu", "--use_fsdp", "--use_kt"], {}),
        (["--use_kt"], {"distributed_type": "MULTI_CPU", "use_cpu": True}),
        (["--cpu"], {"distributed_type": "MULTI_GPU", "kt_config": {"enabled": True}}),
        (["--cpu"], {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}),
    ],
)
def test_two_fsdp2_ranks_on_cpu(plan, flags, launch_file):
    processes, variables = plan(*flags, "--num_processes", 2, **launch_file)
    assert processes == 2
    assert [variables[name] for name in ("ACCELERATE_USE_CPU", "ACCELERATE_USE_FSDP", "FSDP_VERSION")] == [
        "true",
        "true",
        "2",
    ]


def test_plain_cpu_launch_still_starts_one_process(plan):
    assert plan("--cpu", "--num_processes", 2)[0] == 1  # mpirun starts the others


@pytest.mark.parametrize(
    ("flags", "launch_file", "message"),
    [
        ([], {"kt_config": {"lora_rank": 4, "kt_lora_rank": 8}}, "different values"),
        (["--use_kt", "--kt_num_threads", "many"], {}, "--kt_num_threads is 'many'"),
        (["--use_kt", "--use_fsdp", "--fsdp_version", 1], {}, "KT needs FSDP2"),
        (["--use_kt", "--use_deepspeed"], {}, "not with DeepSpeed"),
    ],
)
def test_bad_settings_stop_the_launch(plan, flags, launch_file, message):
    with pytest.raises(ValueError, match=message):
        plan(*flags, **launch_file)
