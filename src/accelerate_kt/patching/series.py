"""Loads the patch series, one file per upstream module, and applies it."""

import importlib.util
import sys
from pathlib import Path

import _accelerate_kt_hook as hook
from accelerate_kt.patching.patch import Patch, apply, patches_in

_PACKAGE = "accelerate_kt_patches"
_patched_modules: set[str] = set()


def install() -> bool:
    """Turn the imported Accelerate into the fork, where the startup hook has not done so. Safe to repeat.

    Returns whether the fork is active. It is not under `ACCELERATE_KT_DISABLE=1`, or on an unsupported release.
    """
    if hook.disabled():
        return False
    hook.register()
    if hook.release() not in hook.SUPPORTED:
        hook.add_unsupported_notice()
        return False
    patch_loaded_modules(aliases_in="")  # other packages may have imported upstream's functions by now
    return True


def patch_loaded_modules(aliases_in: str = "accelerate") -> None:
    """Apply the files of the series that are still pending. A command's waits until that command is imported."""
    pending = {
        name: load_patches(name, file)
        for name, file in patch_files().items()
        if name not in _patched_modules and (name in sys.modules or name not in hook.COMMANDS)
    }
    if pending:
        apply((patch for patches in pending.values() for patch in patches), aliases_in=aliases_in)
        _patched_modules.update(pending)


def patch_files() -> dict[str, Path]:
    """Return each patched upstream module's name, with the file that patches it."""
    root = Path(__file__).parents[2]
    folder = root / _PACKAGE if (root / _PACKAGE).is_dir() else root / "accelerate"  # installed, or a checkout
    return {
        ".".join(("accelerate", *file.relative_to(folder).with_suffix("").parts)): file
        for file in sorted(folder.rglob("*.py"))
    }


def load_patches(upstream_module: str, file: Path) -> list[Patch]:
    """Run one file of the series, and return the patches that it declares."""
    spec = importlib.util.spec_from_file_location(upstream_module.replace("accelerate", _PACKAGE, 1), file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return patches_in(module)
