"""Applies accelerate-kt's patches when Accelerate is imported.

Every Python process runs this at start-up, so it imports nothing that is not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

# Patched modules that `import accelerate` does not load.
COMMANDS = ("accelerate.commands.launch", "accelerate.commands.env")


class _PatchingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        from accelerate_kt.patching.series import patch_loaded_modules

        patch_loaded_modules()

    def get_code(self, name: str) -> "CodeType":
        # `python -m` runs this code in `__main__`, out of the patches' reach. Send it to the patched module.
        return compile(f"from {name} import main; raise SystemExit(main())", name, "exec")


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if (name != "accelerate" and name not in COMMANDS) or disabled():
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def disabled() -> bool:
    return os.environ.get("ACCELERATE_KT_DISABLE", "").strip().lower() in ("1", "true", "yes", "on", "y", "t")


def register() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
