"""Real installs into an empty environment, which borrows only the dependencies from this one."""

import os
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from helpers.commands import run
from tools.environment import copy_package

IS_FORK = "import accelerate.commands.launch as c, accelerate.utils as u; "
IS_FORK += "print(hasattr(u, 'KTransformersPlugin'), '--use_kt' in c.launch_command_parser()._option_string_actions)"
PIP_INSTALL = ("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = copy_package(tmp_path_factory.mktemp("checkout"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "test")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder, checkout)
    return next(folder.glob("*.whl"))


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    # A folder named in a .pth file joins the path, but its own .pth files, ours among them, do not run.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return lambda *arguments, **options: run(tmp_path / "env/bin/python", *arguments, cwd=tmp_path, **options)


@pytest.mark.commands
@pytest.mark.parametrize("how", ["wheel", pytest.param("git", marks=pytest.mark.slow), "editable"])
def test_install_gives_the_fork_and_uninstall_takes_it_away(python, checkout, wheel, how):
    python(*PIP_INSTALL, *{"wheel": [wheel], "git": [f"git+{checkout.as_uri()}"], "editable": ["-e", checkout]}[how])
    assert python("-c", "import sys; print({'torch', 'accelerate'} & set(sys.modules))").stdout.strip() == "set()"
    assert python("-c", IS_FORK).stdout.split() == ["True", "True"]
    python("-m", "pip", "uninstall", "--yes", "accelerate-kt")
    result = python("-c", IS_FORK)
    assert (result.stdout.split(), ".pth" in result.stderr) == (["False", "False"], False)


def test_the_wheel_owns_none_of_upstreams_files(wheel):
    tops = {Path(name).parts[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    hook = {"_accelerate_kt_hook.py", "accelerate_kt.pth", "accelerate_kt.start"}
    command = {"_accelerate_kt_command.py", "accelerate_kt_doctor.py"}
    assert tops == {"accelerate_kt", "accelerate_kt_patches", *hook, *command}


def test_the_variable_switches_the_fork_off():
    code = f"import accelerate_kt; print(accelerate_kt.install()); {IS_FORK}"
    assert run(sys.executable, "-c", code, ACCELERATE_KT_DISABLE=1).stdout.split() == ["False"] * 3


@pytest.mark.parametrize("how", ["target", "checkout"])
def test_install_function_where_the_hook_does_not_run(python, checkout, wheel, tmp_path, how):
    if how == "target":
        python(*PIP_INSTALL, "--target", tmp_path / "target", wheel)
    code = f"""
from accelerate.utils import save_fsdp_model as imported_early
import accelerate, accelerate_kt
print(hasattr(accelerate.utils, 'KTransformersPlugin'), accelerate_kt.install(), accelerate_kt.install())
print(imported_early is accelerate.utils.fsdp_utils.save_fsdp_model, hasattr(imported_early.__wrapped__, '__wrapped__'))
{IS_FORK}
"""
    path = tmp_path / "target" if how == "target" else checkout / "src"
    assert python("-c", code, PYTHONPATH=path).stdout.split() == [
        "False",
        "True",
        "True",
        "True",
        "False",
        "True",
        "True",
    ]


def test_importing_accelerate_loads_neither_the_engine_nor_torchs_slow_modules():
    heavy = {"accelerate_kt.moe.ops", "torch._dynamo", "torch.distributed.tensor", "transformers"}
    assert run(sys.executable, "-c", f"import accelerate, sys; print({heavy} & set(sys.modules))").stdout == "set()\n"


def test_nothing_is_patched_on_an_unsupported_release(tmp_path):
    upstream = Path(sys.modules["accelerate"].__file__).parent
    shutil.copytree(upstream, tmp_path / "accelerate")
    with open(tmp_path / "accelerate" / "__init__.py", "a") as file:
        file.write("\n__version__ = '1.99.0'\ndel utils.str_to_bool\n")  # a name that accelerate_kt imports
    code = "import accelerate as a, os; print(hasattr(a.utils, 'KTransformersPlugin')); "
    code += "a.Accelerator(); a.Accelerator(); "
    code += "os.environ['ACCELERATE_USE_KT'] = '1'; a.Accelerator()"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run(sys.executable, "-W", "always", "-c", code, check=False, PYTHONPATH=path)
    assert result.stdout.split() == ["False"]
    assert result.stderr.count("UserWarning: accelerate-kt does not support Accelerate 1.99.0") == 1
    assert "RuntimeError: accelerate-kt does not support Accelerate 1.99.0" in result.stderr
