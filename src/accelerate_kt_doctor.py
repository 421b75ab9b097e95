"""Checks this Python environment for accelerate-kt, and prints the commands that repair it. It changes nothing.

It needs only the standard library. If accelerate-kt is not installed, run it from a clone:
`python src/accelerate_kt_doctor.py`.
"""

from __future__ import annotations  # it also has to tell an old Python that it is too old

import argparse
import base64
import configparser
import hashlib
import importlib.util
import json
import operator
import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlparse

HERE = Path(__file__).resolve().parent
CLONE = HERE.parent if (HERE.parent / "setup.cfg").is_file() and HERE.name == "src" else None
SWITCH = "ACCELERATE_KT_DISABLE"
DEVELOPMENT_EXTRAS = ("test", "quality")
CPU_FEATURES = re.compile(r"avx2|avx512f|avx512_(bf16|vnni)|avx_vnni|amx_(bf16|int8)|asimd|sve2?|bf16|i8mm")
PROBE_SECONDS = 300
_MARK = "accelerate-kt probe: "
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt, "!=": operator.ne}

Facts = dict  # what `probe` found


class Finding(NamedTuple):
    """A problem or a note, with the commands that repair it."""

    text: str
    commands: tuple[str, ...] = ()


class Requirement(NamedTuple):
    """The versions of a package that accelerate-kt supports."""

    name: str
    bounds: str
    is_optional: bool = False

    def admits(self, version: str) -> bool:
        """Whether a version is within the bounds."""
        clauses = re.findall(r"([<>!=]=?)\s*([\d.]+)", self.bounds)
        return all(_COMPARISONS.get(sign, operator.eq)(_numbers(version), _numbers(bound)) for sign, bound in clauses)


def _numbers(version: str) -> list[int]:
    release = re.match(r"\d+(\.\d+)*", version)
    return [*map(int, release[0].split(".") if release else ()), 0, 0, 0][:3]


def _normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _requirement(line: str, is_optional: bool = False) -> Requirement:
    name, bounds = re.findall(r"^([\w.-]+)(?:\[.*?\])?\s*\(?([^;)]*)", line.strip())[0]
    return Requirement(
        _normalize(name), ",".join(sorted(bounds.replace(" ", "").split(","), reverse=True)), is_optional
    )


class Installation:
    """The installed packages, read from their metadata without importing any.

    `ours` is this project, and `earlier` the other one that has its name on PyPI.
    """

    def __init__(self) -> None:
        self.packages: dict[str, metadata.Distribution] = {}
        self.ours = self.earlier = None
        for package in reversed(list(metadata.distributions())):  # the first on the path wins
            name = _normalize(package.metadata.get("Name") or "")  # type: ignore[attr-defined]
            if name != "accelerate-kt":
                self.packages[name] = package
            elif any(_requirement(line).name == "accelerate" for line in package.requires or ()):
                self.ours = package
            else:  # it has our name, but holds a copy of Accelerate instead of requiring it
                self.earlier = package
        self.requirements = {each.name: each for each in reversed(list(self._declared_requirements()))}

    def _declared_requirements(self) -> Iterator[Requirement]:
        if self.ours is not None:
            yield Requirement("python", self.ours.metadata["Requires-Python"])
            for line in self.ours.requires or ():
                extra = "".join(re.findall(r"extra == ['\"](.+?)['\"]", line))
                if extra not in DEVELOPMENT_EXTRAS:
                    yield _requirement(line, bool(extra))
        elif CLONE is not None:
            setup = configparser.ConfigParser()
            setup.read(CLONE / "setup.cfg", "utf-8")
            yield Requirement("python", setup["options"]["python_requires"])
            for extra, lines in [("", setup["options"]["install_requires"]), *setup["options.extras_require"].items()]:
                if extra not in DEVELOPMENT_EXTRAS:
                    yield from (_requirement(line, bool(extra)) for line in lines.splitlines() if line.strip())

    def version(self, name: str) -> str | None:
        """Return the version of a package or of `python`, or None if it is not installed."""
        if name == "python":
            return platform.python_version()
        return self.packages[name].version if name in self.packages else None

    def fits(self, name: str) -> bool:
        """Whether a package is installed in a supported version."""
        version = self.version(name)
        return version is not None and (name not in self.requirements or self.requirements[name].admits(version))

    def pinning_the_earlier(self) -> list[str]:
        """List the packages that require an exact version of the earlier accelerate-kt."""
        ours = _numbers(self.ours.version) if self.ours else None
        return sorted(
            name
            for name, package in self.packages.items()
            for pin in re.findall(r"(?m)^accelerate[-_]kt\s*\(?==\s*(\S+)", "\n".join(package.requires or ()))[:1]
            if _numbers(pin) != ours
        )

    def install_ours(self) -> str:
        """Return the command that reinstalls this project from its source. By name, pip would fetch the earlier one."""
        origin = json.loads((self.ours and self.ours.read_text("direct_url.json")) or "{}")
        url, vcs = origin.get("url", ""), origin.get("vcs_info")
        path = unquote(urlparse(url).path)
        if CLONE is not None:
            source = str(CLONE)
        elif vcs:
            source = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
        elif url.startswith("file:") and os.path.exists(path):
            source = path
        else:
            source = url if url.startswith("http") else "/path/to/your/clone/of/accelerate-kt"
        return _reinstall(*(["--editable"] if origin.get("dir_info", {}).get("editable") else []), source)

    def install_upstream(self) -> str:
        """Return the command that reinstalls a supported Accelerate."""
        bounds = self.requirements.get("accelerate", Requirement("accelerate", "")).bounds
        return _reinstall(
            f"accelerate=={self.version('accelerate')}" if self.fits("accelerate") else f"accelerate{bounds}"
        )


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _reinstall(*arguments: str) -> str:
    return _pip("install", "--force-reinstall", "--no-deps", *arguments)  # or pip would reinstall torch too


def damaged_files(package: metadata.Distribution) -> list[str]:
    """List a package's Python files that are missing or changed, which `pip check` does not see.

    It reads RECORD itself, because `Distribution.files` hides missing files from Python 3.12 on.
    """
    damaged = []
    for name, digest in re.findall(r"(?m)^([^,.][^,]*\.(?:py|pth)),sha256=([^,]+),", package.read_text("RECORD") or ""):
        file = Path(str(package.locate_file(name)))
        actual = hashlib.sha256(file.read_bytes()).digest() if file.is_file() else b""
        if base64.urlsafe_b64encode(actual).decode().rstrip("=") != digest:
            damaged.append(name)
    return damaged


def problems(installed: Installation, facts: Facts) -> list[Finding]:
    """List what keeps the fork from working: causes, not their symptoms, in the order in which to repair them."""
    found = [*_dependency_problems(installed), *_installation_problems(installed, facts)]
    if facts.get("disabled"):
        found.append(Finding(f"{SWITCH} is set, which switches the fork off.", (f"unset {SWITCH}",)))
    if found or facts.get("active"):
        return found
    if "torch_error" in facts:
        command = _pip("install", "--force-reinstall", f"torch=={(installed.version('torch') or '').split('+')[0]}")
        return [Finding(f"`import torch` fails: {facts['torch_error']}", (command,))]
    if facts.get("hook") is False and sys.flags.no_site:
        return [Finding("The startup hook does not run under `python -S`. Call `accelerate_kt.install()` first.")]
    if facts.get("hook") is False:
        text = "The startup hook did not run, so Accelerate is stock. Python runs no hook for a package on PYTHONPATH."
        return [Finding(text, (installed.install_ours(),))]
    reason = facts.get("accelerate_error", "it is not patched")
    commands = (installed.install_upstream(), installed.install_ours())
    return [Finding(f"`import accelerate` does not give the fork: {reason}", commands)]


def _dependency_problems(installed: Installation) -> Iterator[Finding]:
    for name, bounds, is_optional in installed.requirements.values():
        if name == "python" and not installed.fits(name):
            yield Finding(f"Python {installed.version(name)} is not {bounds}. Make an environment with a newer one.")
        elif name != "accelerate" and not is_optional and not installed.fits(name):
            text = f"{name} is {installed.version(name) or 'not installed'}, and has to be {bounds}."
            yield Finding(text, (_pip("install", name + bounds),))


def _installation_problems(installed: Installation, facts: Facts) -> Iterator[Finding]:
    if installed.earlier is not None:
        pins = ", ".join(installed.pinning_the_earlier())
        yield Finding(
            f"The earlier accelerate-kt ({installed.earlier.version}, from PyPI) is installed. It is another project, "
            f"and it overwrites Accelerate's files.{f' It is required by {pins}.' if pins else ''}",
            (_pip("uninstall", "--yes", "accelerate-kt"), installed.install_upstream(), installed.install_ours()),
        )
        return
    upstream, repair = installed.packages.get("accelerate"), (installed.install_upstream(),)
    if upstream is None:
        yield Finding("Upstream Accelerate is not installed.", repair)
    elif not installed.fits("accelerate"):
        yield Finding(f"Accelerate {upstream.version} is not supported, so nothing is patched.", repair)
    elif damaged := damaged_files(upstream):
        yield Finding(
            f"{len(damaged)} of Accelerate's files are missing or changed, such as {damaged[0]}. Removing or replacing "
            "the earlier accelerate-kt does that.",
            repair,
        )
    elif not facts.get("active") and (shadow := _shadow(upstream, facts.get("origin"))):
        command = shlex.join(["mv", str(shadow), str(shadow.with_name(f"my_{shadow.name}"))])
        yield Finding(f"`import accelerate` finds {shadow}, which hides the installed one.", (command,))
    if installed.ours is None:
        yield Finding("accelerate-kt is not installed.", (installed.install_ours(),))
    elif not facts.get("active") and (damaged := damaged_files(installed.ours)):
        what = "startup hook" if damaged[0].endswith(".pth") else "file"
        yield Finding(f"accelerate-kt's {what} {damaged[0]} is missing or changed.", (installed.install_ours(),))


def _shadow(upstream: metadata.Distribution, origin: str | None) -> Path | None:
    """Return the file or folder that `import accelerate` finds in place of the installed package, if any."""
    is_editable = '"editable": true' in (upstream.read_text("direct_url.json") or "")
    if origin is None or is_editable:
        return None
    file = Path(origin).resolve()
    if file == Path(str(upstream.locate_file("accelerate/__init__.py"))).resolve():
        return None
    return file.parent if file.name == "__init__.py" else file


def notes(installed: Installation) -> Iterator[Finding]:
    """Yield the findings that do not keep the fork from working."""
    for name, bounds, is_optional in installed.requirements.values():
        version = installed.version(name)
        if is_optional and version and not installed.fits(name) and f"{name}-kt" not in installed.packages:
            text = f"{name} is {version}. Our features for it need {bounds}."
            yield Finding(text, (_pip("install", name + bounds),))
    for name in installed.pinning_the_earlier():
        yield Finding(f"{name} pins the earlier accelerate-kt. Install or upgrade it only with --no-deps.")
    if "llamafactory-kt" in installed.packages:
        yield Finding("llamafactory-kt refuses to start beside upstream Accelerate, which this fork needs.")


def probe() -> None:
    """Import torch and Accelerate, and print each fact as soon as it is known, since an import may crash."""

    def tell(**facts: object) -> None:
        print(f"\n{_MARK}{json.dumps(facts)}", flush=True)

    hook, spec = sys.modules.get("_accelerate_kt_hook"), importlib.util.find_spec("accelerate")
    tell(hook=hook is not None, disabled=hook and hook.disabled(), origin=spec and spec.origin, stage="torch")
    import torch

    tell(stage="hardware")
    try:
        tell(devices=_devices(torch), kernels=torch.backends.cpu.get_cpu_capability())
        compute = runpy.run_path(str(HERE / "accelerate_kt" / "kernels" / "precision.py"))  # the engine's own rule
        types = {
            str(each): str(compute["compute_dtype"](each)) for each in (torch.bfloat16, torch.float16, torch.float32)
        }
        limits = runpy.run_path(str(HERE / "accelerate_kt" / "utils" / "limits.py"))
        tell(compute=types, threads=limits["default_threads"](), memory=limits["host_memory"]())
    except Exception as error:  # Accelerate may work all the same
        tell(hardware_error=repr(error))
    tell(stage="accelerate")
    import accelerate.utils

    # The earlier package has this class too, as one of Accelerate's own.
    plugin = getattr(accelerate.utils, "KTransformersPlugin", object)
    tell(active=plugin.__module__.startswith("accelerate_kt."), stage=None)


def _devices(torch: ModuleType) -> list[str]:
    found = []
    for kind in ("cuda", "xpu"):
        backend: Any = getattr(torch, kind, None)
        for index in range(backend.device_count() if backend and backend.is_available() else 0):
            device = backend.get_device_properties(index)
            found.append(f"{kind}:{index} {device.name}, {_gib(device.total_memory)}")
    return found + ["mps"] * torch.backends.mps.is_available()


def run_probe() -> Facts:
    """Run `probe` in a child process, and return its facts, with the error of the stage that it stopped in."""
    code = f"import runpy; runpy.run_path({__file__!r})['probe']()"
    command = [sys.executable, *["-S"] * sys.flags.no_site, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace") as child:
        try:
            output, errors = child.communicate(timeout=PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            output, errors = child.communicate()[0], f"no answer in {PROBE_SECONDS} s"
    facts: Facts = {}
    for line in re.findall(f"(?m)^{_MARK}(.*)", output):
        facts.update(json.loads(line))
    if facts.get("stage"):
        lines = errors.strip().splitlines() if child.returncode in (1, -9) else []
        facts[f"{facts['stage']}_error"] = lines[-1] if lines else f"Python ended with status {child.returncode}"
    return facts


def training_problems(installed: Installation, facts: Facts) -> Iterator[Finding]:
    """Run the trial training in one process, and on two ranks if there are two GPUs, and yield its failures."""
    if missing := [name for name in ("transformers", "peft") if not installed.version(name)]:
        yield Finding(f"--train needs {' and '.join(missing)}.", (_pip("install", *missing),))
        return
    print(flush=True)
    gpus = sum(not device.startswith("mps") for device in facts.get("devices", ()))
    ranks = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    variables = {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    commands = [[sys.executable, *launcher, "-m", "accelerate_kt.cli.trial_training"] for launcher in ([], ranks)]
    children = [subprocess.Popen(each, env=os.environ | variables, **options) for each in commands[: 1 + (gpus > 1)]]
    for child in children:
        try:
            output, errors = child.communicate(timeout=PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            child.terminate()  # so that a launcher ends its ranks
            output, errors = child.communicate()
            errors += f"\nNo answer in {PROBE_SECONDS} s."
        print(output, end="", flush=True)
        if child.returncode:
            last = "\n".join(errors.strip().splitlines()[-80:])
            yield Finding(f"A tiny MoE does not train rightly here. Paste all of this into a bug report.\n{last}")


def _read(file: str) -> str:
    try:
        return Path(file).read_text("utf-8")
    except OSError:
        return ""


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


def _memory(facts: Facts) -> str:
    if not hasattr(os, "sysconf"):
        return "unknown"
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = re.findall(r"MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"))
    parts = [_gib(total), *(f"{_gib(int(size) * 1024)} available" for size in available)]
    if facts.get("memory", total) < total:
        parts.append(f"this container may use {_gib(facts['memory'])}")
    return ", ".join(parts)


def machine(facts: Facts) -> dict[str, str]:
    """Return the report's rows on the hardware."""
    cpu = _read("/proc/cpuinfo")
    model = re.findall(r"(?m)^model name\s*: (.*)", cpu) or [platform.processor() or platform.machine()]
    flags = " ".join(re.findall(r"(?m)^(?:flags|Features)\s*: (.*)", cpu)[:1]).split()
    unknown = f"unknown ({facts.get('torch_error') or facts.get('hardware_error')})"
    compute = ", ".join(f"{given} in {used}" for given, used in facts.get("compute", {}).items()).replace("torch.", "")
    features = " ".join(filter(CPU_FEATURES.fullmatch, flags)) or "none found"
    return {
        "CPU": f"{model[0]}, {os.cpu_count()} logical cores",
        "CPU features": features + (f"; torch uses {facts['kernels']}" if "kernels" in facts else ""),
        "Memory": _memory(facts),
        "Devices": "; ".join(facts.get("devices", [unknown])) or "none, so everything runs on the CPU",
        "Experts compute": f"{compute}; threads: {facts['threads']}" if compute else unknown,
    }


def versions(installed: Installation) -> dict[str, str]:
    """Return the report's rows on the installed packages."""
    rows = {"accelerate-kt": installed.ours.version if installed.ours else "not installed"}
    for name, bounds, is_optional in reversed(installed.requirements.values()):
        version = installed.version(name)
        verdict = "optional" if is_optional and not version else "ok" if installed.fits(name) else "needs"
        rows[name] = f"{version or 'not installed':<16}{verdict} {bounds}"
    others = (name for name in sorted(installed.packages) if name.endswith("-kt") or name == "kt-kernel")
    return rows | {name: installed.packages[name].version for name in others}


def main(arguments: list[str]) -> int:
    """Print the report, and return the exit status."""
    epilog = "The exit status is 0 if the fork is active and there is no problem, else 1."
    parser = argparse.ArgumentParser(prog="accelerate-kt doctor", description=__doc__, epilog=epilog)
    parser.add_argument("--train", action="store_true", help="also train a tiny MoE here, and compare with PyTorch")
    trains = parser.parse_args(arguments).train
    installed, facts = Installation(), run_probe()
    print(f"The fork is {'active' if facts.get('active') else 'NOT active'} in {sys.executable}")
    for rows in (versions(installed), machine(facts)):
        print("", *(f"{name:<18}{value}" for name, value in rows.items()), sep="\n")
    found = problems(installed, facts)
    if trains and not found:
        found = list(training_problems(installed, facts))
    if any(" -m pip " in command for each in found for command in each.commands) and "pip" not in installed.packages:
        found.insert(0, Finding("There is no pip to repair with.", (shlex.join([sys.executable, "-m", "ensurepip"]),)))
    for label, findings in (("Note", notes(installed)), ("Problem", found)):
        for text, commands in findings:
            print(f"\n{label}: {text}", *(f"    {command}" for command in commands), sep="\n")
    if not found:
        print("" if trains else "\nNothing was trained. To try that too, add --train.", "No problems found.", sep="\n")
    elif any(finding.commands for finding in found):
        print("\nRun the commands in this order, then check again.")
    return 1 if found else 0


if __name__ == "__main__":
    if CLONE is not None and Path(sys.path[0]).resolve() == HERE:
        del sys.path[0]  # metadata left by a build in the clone would pass for an installation
    sys.exit(main(sys.argv[1:]))
