"""Each test breaks an environment, runs the commands that the doctor prints, and checks that they repair it."""

import os
import re
import subprocess
import sys

import pytest

from tools import releases, support
from tools.environment import Environment

EARLIER = "accelerate-kt==1.14.0.post4"
UPSTREAM = releases.base_tag()
USES_THE_FORK = """
import accelerate
plugin = accelerate.utils.KTransformersPlugin(enabled=True)
assert accelerate.Accelerator(kt_config=plugin).state.kt_config is plugin
"""


def from_clone(clone):
    return clone / "src" / "accelerate_kt_doctor.py"


def installed(environment):
    return environment.python.with_name("accelerate-kt"), "doctor"


def problems_in(result):
    assert (result.returncode, result.stderr) == (1, ""), result.stdout
    assert result.stdout.startswith("The fork is NOT active")
    return re.findall(r"(?m)^Problem: (.*)", result.stdout)


def repair(environment, result, **variables):
    """Paste the commands into a shell, then use the fork in that shell."""
    commands = re.findall(r"(?m)^    (.*)", result.stdout.partition("\nProblem: ")[2])
    script = "\n".join([*commands, '"$0" -c "$1"'])
    # pip reads "0" as: build with the setuptools that is here, which saves a download.
    variables = os.environ | {"PIP_NO_BUILD_ISOLATION": "0", "PIP_COMPILE": "0"} | variables
    shell = ["sh", "-ec", script, environment.python, USES_THE_FORK]
    done = subprocess.run(shell, cwd=environment.folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, script + done.stdout + done.stderr
    assert not list(environment.packages.glob("torch*"))


def test_ours_installed_over_the_earlier_package(environment, clone):
    environment.install(releases.wheel(UPSTREAM))
    environment.install(EARLIER)
    environment.install(clone)
    assert environment.run("-c", "from accelerate import Accelerator").returncode == 1
    result = environment.run(*installed(environment))
    (problem,) = problems_in(result)
    assert "of Accelerate's files are missing" in problem
    assert re.search(r"Experts compute +bfloat16 in (bfloat16|float32), float16 in float32", result.stdout)
    repair(environment, result)

    healthy = environment.run(*installed(environment))
    assert (healthy.returncode, healthy.stdout.splitlines()[-1]) == (0, "No problems found.")
    for row in ("The fork is active", rf"accelerate +{UPSTREAM} +ok >=", r"Memory +\d", r"CPU features +\w", "Devices"):
        assert re.search(f"(?m)^{row}", healthy.stdout)
    assert "unknown" not in healthy.stdout


def test_the_earlier_package_pulled_back_in_by_peft_kt(environment, clone):
    environment.install(releases.wheel(UPSTREAM), clone, "peft-kt==0.18.1")
    # The step that pip would take for peft-kt, without the step that would replace torch.
    metadata = next(environment.packages.glob("peft_kt-*/METADATA")).read_text("utf-8")
    environment.install(*re.findall(r"(?m)^Requires-Dist: (accelerate-kt.*)", metadata))
    assert not installed(environment)[0].exists()
    result = environment.run(from_clone(clone))
    (problem,) = problems_in(result)
    assert re.search(r"earlier accelerate-kt \(1\.14\.0\.post4.*required by peft-kt", problem)
    assert "Note: peft-kt pins the earlier accelerate-kt" in result.stdout
    repair(environment, result)
    assert list(environment.packages.glob("peft_kt-*"))


def test_an_unsupported_release(environment, clone):
    major, oldest = support.supported()[0]
    environment.install(releases.wheel(f"{major}.{oldest - 1}.0"), clone)
    result = environment.run(*installed(environment))
    assert problems_in(result) == [f"Accelerate {major}.{oldest - 1}.0 is not supported, so nothing is patched."]
    repair(environment, result)


@pytest.mark.parametrize("cause", ["only on the path", "deleted"])
def test_a_hook_that_did_not_run(environment, clone, tmp_path, cause):
    environment.install(releases.wheel(UPSTREAM))
    if cause == "deleted":
        environment.install(clone)
        (environment.packages / "accelerate_kt.pth").unlink()
        (environment.packages / "accelerate_kt.start").unlink()
        variables = {}
    else:
        environment.install("--target", tmp_path / "target", clone)
        variables = {"PYTHONPATH": str(tmp_path / "target")}
    result = environment.run("-m", "accelerate_kt_doctor", **variables)
    (problem,) = problems_in(result)
    assert "startup hook" in problem
    repair(environment, result, **variables)


def test_switched_off_and_hidden_by_the_users_own_file(environment, clone):
    environment.install(releases.wheel(UPSTREAM), clone)
    (environment.folder / "accelerate.py").write_text("")
    result = environment.run(*installed(environment), ACCELERATE_KT_DISABLE="1")
    hidden, switched_off = problems_in(result)
    assert "accelerate.py, which hides" in hidden and "ACCELERATE_KT_DISABLE is set" in switched_off
    repair(environment, result, ACCELERATE_KT_DISABLE="1")


def test_from_a_clone_in_an_empty_environment(clone, tmp_path):
    subprocess.run([sys.executable, "setup.py", "--quiet", "egg_info"], cwd=clone, check=True)  # as a build leaves it
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    result = subprocess.run([tmp_path / "empty/bin/python", from_clone(clone)], capture_output=True, text=True)
    problems = "\n".join(problems_in(result))
    for expected in ("no pip", "torch is not installed", "Accelerate is not installed", "-kt is not installed"):
        assert expected in problems


def test_a_torch_that_crashes(clone, tmp_path):
    environment = Environment(tmp_path)
    environment.install(releases.wheel(UPSTREAM), clone)
    (environment.packages / "torch.py").write_text("import os; os.abort()")
    result = environment.run(*installed(environment))
    assert problems_in(result) == ["`import torch` fails: Python ended with status -6"]
