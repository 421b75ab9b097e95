"""Launch files as people write them, from their bytes to the variables that a job gets."""

import dataclasses
import json
import os
import random
import sys
import tracemalloc
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
import yaml
from accelerate import utils
from accelerate.commands import launch as launcher
from accelerate.commands.config import load_config_from_file
from accelerate.commands.config.config_args import ClusterConfig

from accelerate_kt.config.launch_file import _section_keys
from helpers.commands import ROOT, run

CLEAN = yaml.safe_load((ROOT / "tests" / "data" / "legacy_kt_config.yaml").read_text()) | {
    "mixed_precision": "no",
    "debug": False,
    "gpu_ids": "all",
    "main_process_port": 29711,
    "parallelism_config": {
        "parallelism_config_cp_size": 2,
        "parallelism_config_cp_comm_strategy": "alltoall",
        "parallelism_config_cp_backend": "torch",
    },
    "dynamo_config": {"dynamo_backend": "no", "dynamo_use_fullgraph": True, "dynamo_mode": "max-autotune"},
}
FREE_TEXT = ("main_training_function", "rdzv_backend", "kt_backend")
PLAIN = "distributed_type: 'NO'\n"
MULTI_GPU = "distributed_type: MULTI_GPU\n"
FSDP2 = "distributed_type: FSDP\nnum_processes: 2\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.fixture
def job(tmp_path):
    """Returns how many processes a launch file would start, and their new variables."""

    def job(text, *flags, name="launch.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = ["--config_file", str(tmp_path / name), *map(str, flags), "script.py"]
        args, *_ = launcher._validate_launch_command(launcher.launch_command_parser().parse_args(arguments))
        if args.use_fsdp or args.multi_gpu:
            variables = launcher.prepare_multi_gpu_env(args)
        else:
            variables = launcher.prepare_simple_launcher_cmd_env(args)[1]
        return args.num_processes, dict(variables.items() - os.environ.items())

    return job


def meaning(planned):
    """What a rank makes of a job's variables. Upstream reads several spellings of those that its plugins take."""
    processes, variables = planned
    with utils.clear_environment():
        os.environ.update(variables)
        plugins = [utils.TorchDynamoPlugin(), utils.ParallelismConfig()]
        plugins += [utils.FullyShardedDataParallelPlugin()] if "ACCELERATE_USE_FSDP" in variables else []
    others = {name: value for name, value in variables.items() if not name.startswith(("FSDP_", "ACCELERATE_DYNAMO_"))}
    return processes, [vars(plugin) for plugin in plugins], others, variables.get("FSDP_TRANSFORMER_CLS_TO_WRAP")


def retyped(mapping, generator, indent=""):
    """The same settings, as another person might type them."""
    lines = []
    for key, value in generator.sample(list(mapping.items()), len(mapping)):
        if isinstance(value, dict):
            lines += [f"{indent}{key}:", *retyped(value, generator, " " * generator.randint(1, 4))]
            continue
        if isinstance(value, bool):
            value = generator.choice(["true", "yes", "on", 1] if value else ["false", "no", "off", 0])
        case = str if key in FREE_TEXT else generator.choice([str.lower, str.upper, str.title, str.swapcase])
        quote, end = generator.choice(["", "'", '"']), generator.choice(["", "  ", "\t", " # why", "\n"])
        lines.append(f"{indent}{key}: {quote}{case(str(value))}{quote}{end}")
    return lines


@pytest.mark.parametrize("seed", range(25))
def test_any_spelling_gives_the_clean_files_job(job, tmp_path, announced, seed):
    generator = random.Random(seed)
    text = generator.choice(["", "\ufeff"]) + generator.choice(["\n", "\r\n"]).join(retyped(CLEAN, generator))
    data = text.encode(generator.choice(["utf-8", "utf-16-le", "utf-16-be"]))
    assert meaning(job(data)) == meaning(job(yaml.safe_dump(CLEAN)))
    assert not announced()


@pytest.mark.parametrize("name", ["launch.json", "launch.JSON", "launch.yaml"])
@pytest.mark.parametrize("indent", [None, "\t"])
def test_json(job, name, indent):
    text = "\ufeff" + json.dumps(CLEAN, indent=indent, separators=(",", ":")).replace("\n", "\r\n")
    assert job(text, name=name) == job(yaml.safe_dump(CLEAN))


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ("distributed_type: NO", PLAIN),
        ("distributed_type:\nnum_processes: 1", PLAIN),
        (PLAIN + "kt_config:\nfsdp_config: {}\nparallelism_config: ''\ndynamo_config: []", PLAIN),
        (PLAIN + "main_process_port: ''\nnum_machines: null\ndynamo_backend: NO\nfp16: 'false'", PLAIN),
        (PLAIN + "gpu_ids: [0, 1]", PLAIN + "gpu_ids: 0,1"),
        (PLAIN + "debug: 'false'\nuse_cpu: 'off'\nenable_cpu_affinity: 'No'\nmixed_precision: no", PLAIN),
        (PLAIN + "gpu_ids: 0", PLAIN + "gpu_ids: '0'"),
        (FSDP2 + "  fsdp_min_num_params: 1e6", FSDP2 + "  fsdp_min_num_params: 1000000"),
        (FSDP2 + "  offload_params: 'Yes'", FSDP2 + "  fsdp_offload_params: true"),
        (FSDP2 + "  fsdp_offload_params:", FSDP2),
        (FSDP2 + "  fsdp_offload_params: ''\n  fsdp_auto_wrap_policy: ''", FSDP2),
        (FSDP2 + "  fsdp_state_dict_type: 3", FSDP2 + "  fsdp_state_dict_type: SHARDED_STATE_DICT"),
        (FSDP2 + "  fsdp_sync_module_states: 'false'", FSDP2 + "  fsdp_sync_module_states: false"),
        (FSDP2 + "  transformer_layer_cls_to_wrap: [A, B]", FSDP2 + "  transformer_layer_cls_to_wrap: A,B"),
    ],
)
def test_other_forms(job, announced, written, clean):
    assert meaning(job(written)) == meaning(job(clean))
    assert not announced()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "kt_confg: {enabled: true}", "line 2: unknown key `kt_confg`. Did you mean `kt_config`"),
        (PLAIN + "Num-Processes: 2", "Did you mean `num_processes`"),
        (PLAIN + "kt_num_threads: 2", "`kt_num_threads`. It belongs indented under `kt_config:`"),
        (PLAIN + "fsdp_verison: 2", "Did you mean `fsdp_version`, indented under `fsdp_config:`"),
        (PLAIN + "zzz: 2", "The keys are compute_environment, "),
        (PLAIN + "kt_config:\n  num_thread: 2", "line 3: .* in `kt_config`. Did you mean `kt_num_threads`"),
        (PLAIN + "kt_config:\n  num_processes: 2", "It belongs at the top level"),
        (PLAIN + "kt_config:\n  kt_num_threads: 0", "line 3: `kt_num_threads` is 0, .* 1 or more"),
        (PLAIN + "kt_config: true", "`kt_config` is True, but must be a section"),
        ('{"distributed_type": "NO",\n"kt_config": {"kt_timeout": "two"}}', "line 2: `kt_timeout` is 'two'"),
        ("distributed_type: fsdp2", "line 1: `distributed_type` is 'fsdp2', but must be one of NO, MULTI_CPU"),
        (FSDP2 + "\tfsdp_offload_params: true", "line 5, column 1: YAML allows no tab here"),
        (FSDP2 + " fsdp_offload_params: true", "line 5, column 2: .* indent the keys of a section alike"),
        ("distributed_type:\xa0FSDP\nnum_processes: 2", "Line 1 has a no-break space"),
        ("", "is empty"),
        ("- distributed_type: FSDP", "holds no `key: value` lines"),
        ((PLAIN + "# é").encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_stops_the_launch(job, text, message):
    with pytest.raises(ValueError, match=f"launch.yaml.*{message}"):
        job(text)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN + "num_processes: two",
        PLAIN + "mixed_precision: bfloat16",
        "num_processes: 2",
        FSDP2 + "  fsdp_offload_params: cpu",
        FSDP2 + "  fsdp_auto_wrap_policy: layers",
        FSDP2 + "  fsdp_reshard_after_forward: FULL_SHARD",
        FSDP2 + "  fsdp_state_dict_type: local_state_dict",
        FSDP2 + "parallelism_config:\n  parallelism_config_cp_size: 0",
        FSDP2.replace("version: 2", "version: 3") + "kt_config: {enabled: true}",
    ],
)
def test_a_bad_value_of_upstreams_fails_in_the_launcher_or_a_rank(job, text):
    with pytest.raises((ValueError, TypeError)):
        meaning(job(text))


@pytest.mark.parametrize("seed", range(25))
def test_a_slip_of_one_letter_is_traced_to_its_key(job, announced, seed):
    generator, settings = random.Random(seed), json.loads(json.dumps(CLEAN))
    section = generator.choice([settings, *(value for value in settings.values() if isinstance(value, dict))])
    key = generator.choice([key for key in section if key not in ("fsdp_version", "lora_rank")])
    at = generator.randrange(len(key))
    section[key[:at] + generator.choice(["", "q", key[at] * 2]) + key[at + 1 :]] = section.pop(key)
    try:
        job(yaml.safe_dump(settings))
        said = announced()[0]
    except ValueError as error:
        said = str(error)
    assert f"Did you mean `{key}`?" in said


@pytest.mark.parametrize(
    ("text", "flags", "same_as", "warning"),
    [
        (FSDP2 + "  fsdp_backward_prefetch_policy: BACKWARD_PRE", [], FSDP2, "Did you mean `fsdp_backward_prefetch`"),
        (FSDP2 + "  fsdp_verison: 1", [], FSDP2, "line 5: unknown key `fsdp_verison` in `fsdp_config` is ignored"),
        (PLAIN + "parallelism_config: {cp_size: 2}", [], PLAIN, "Did you mean `parallelism_config_cp_size`"),
        (PLAIN + "debug: true\ndebug: false", [], PLAIN, "`debug` is on lines 2 and 3. Only the last counts"),
        (PLAIN + "num_processes: $GPUS", ["--num_processes", 1], PLAIN, "is '$GPUS', but must be a whole number"),
        (PLAIN + "machine_rank: $RANK", [], PLAIN, "It is passed on as written"),
        (PLAIN + "debug: flase", [], PLAIN + "debug: true", "line 2: `debug` is 'flase', but must be true or false"),
        (PLAIN + "fsdp_config: offload", [], PLAIN, "must be a section"),
    ],
)
def test_what_upstream_runs_still_runs_with_a_warning(job, announced, text, flags, same_as, warning):
    assert job(text, *flags) == job(same_as)
    (said,) = announced()
    assert warning in said


def test_published_files_mean_what_they_do_upstream(job, tmp_path, announced):
    files = [*distribution("trl").locate_file("trl/accelerate_configs").glob("*.yaml")]
    assert files
    for file in [*files, utils.write_basic_config(save_location=str(tmp_path / "default.yaml"))]:
        theirs = load_config_from_file.__wrapped__(str(file))
        theirs.downcast_bf16 = False  # written as 'no'
        assert load_config_from_file(str(file)) == theirs
        job(file.read_text())
    assert not announced()


def test_a_sagemaker_file(tmp_path):
    text = "compute_environment: amazon_sagemaker\ndistributed_type: no\nec2_instance_type: a\niam_role_name: b"
    (tmp_path / "launch.yaml").write_text(text + "\nnum_machines: '2'")
    config = load_config_from_file(str(tmp_path / "launch.yaml"))
    assert (type(config).__name__, config.distributed_type, config.num_machines) == ("SageMakerConfig", "NO", 2)


@pytest.mark.parametrize(
    ("text", "processes"),
    [
        (MULTI_GPU + "num_processes: auto", "auto"),
        (PLAIN + "num_machines: 0\nfsdp_config: {fsdp_offload_params: cpu}", 1),
        (MULTI_GPU + "num_processes: 2\ndeepspeed_config: None\ndowncast_bf16: None", 2),
        (PLAIN + "num_processes: 1\nmain_process_port: ${MASTER_PORT}", 1),
        ("distributed_type: MULTI_CPU\nnum_processes: null", None),
    ],
)
def test_odd_files_that_upstream_starts(job, text, processes):
    assert job(text)[0] == processes


def test_empty_gpu_ids_do_not_become_all(job, tmp_path):
    job(PLAIN + "gpu_ids: ''")
    assert load_config_from_file(str(tmp_path / "launch.yaml")).gpu_ids == ""


ON_STOCK = """
import json, os, sys
from accelerate import utils
from accelerate.commands import launch

parser, before, jobs = launch.launch_command_parser(), dict(os.environ), {}
for file in sys.argv[1:]:
    try:
        args, *_ = launch._validate_launch_command(parser.parse_args(["--config_file", file, "script.py"]))
        if args.use_fsdp:
            variables = launch.prepare_multi_gpu_env(args)
            assert int(args.nproc_per_node) > 0
            with utils.clear_environment():
                os.environ.update(variables)
                utils.FullyShardedDataParallelPlugin(), utils.ParallelismConfig()
        else:
            variables = launch.prepare_simple_launcher_cmd_env(args)[1]
        jobs[file] = args.num_processes, dict(variables.items() - before.items())
    except Exception:
        pass
print(json.dumps(jobs))
"""


@pytest.mark.commands
def test_whatever_stock_starts_starts_the_same(job, tmp_path):
    """Each key in turn gets each odd value, in a plain job and under FSDP2."""
    names = [field.name for field in dataclasses.fields(ClusterConfig)]
    places = [(None, name) for name in names if name not in ("kt_config", "distributed_type")]
    places += [(section, key) for section in ("fsdp_config", "parallelism_config") for key in _section_keys()[section]]
    files = []
    for base in (PLAIN, FSDP2):
        for section, key in places:
            for value in ("verbose(", -1, 1e-05):
                settings = yaml.safe_load(base) | {"main_process_port": 29711}
                (settings.setdefault(section, {}) if section else settings)[key] = value
                if key not in ("fsdp_plan", "fsdp_ignored_modules") or base == PLAIN:  # whose meaning we extend
                    files.append(tmp_path / f"{key}-{len(files)}.json")
                    files[-1].write_text(json.dumps(settings))
    stock = json.loads(run(sys.executable, "-c", ON_STOCK, *files, ACCELERATE_KT_DISABLE=1).stdout)
    assert {"downcast_bf16", "debug", "fsdp_min_num_params"} <= {os.path.basename(file).split("-")[0] for file in stock}
    for file, (processes, variables) in stock.items():
        ours = job(Path(file).read_text(), name="launch.json")
        for each in (variables, ours[1]):
            each.pop("HF_HUB_OFFLINE", None)
        if "ACCELERATE_USE_FSDP" in variables and not torch.accelerator.is_available():
            variables["ACCELERATE_USE_CPU"] = "true"  # with which the ranks are one job
        assert ours == (processes, variables), file


def test_a_number_in_json_is_a_number(tmp_path):
    (tmp_path / "a.json").write_text('{"distributed_type": "MEGATRON_LM", "megatron_lm_config": {"clipping": 1e-05}}')
    assert load_config_from_file(str(tmp_path / "a.json")).megatron_lm_config == {"clipping": 1e-05}


def test_with_kt_off_its_variables_are_not_read(job, monkeypatch):
    expected = job(PLAIN)
    monkeypatch.setenv("ACCELERATE_KT_NUM_THREADS", "many")
    assert job(PLAIN) == expected


@pytest.mark.parametrize(
    "use",
    [
        "downcast_bf16: *g",
        "num_machines: *g",
        "tpu_env: *g",
        "kt_config: *g",
        "kt_config: {kt_timeout: *g}",
        "kt_config: {kt_activation_policy: {cpu: *g}}",
        "fsdp_config: {fsdp_state_dict_type: *g}",
        "deepspeed_config: {zero_stage: *g}",
        "distributed_type: FSDP\nnum_processes: 2\nfsdp_config: {fsdp_plan: {a: *g}}",
    ],
)
def test_nested_aliases_are_never_written_out(job, use):
    """Seven levels of nine would take 25 MB as text."""
    levels = [
        f"  {name}: &{name} [{', '.join([item] * 9)}]"
        for name, item in zip("abcdefg", ["x", *(f"*{name}" for name in "abcdef")], strict=True)
    ]
    job(PLAIN)  # which imports and caches what every launch needs
    tracemalloc.start()
    try:
        with suppress(ValueError, TypeError):
            job("\n".join([PLAIN + "megatron_lm_config:", *levels, use]))
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
