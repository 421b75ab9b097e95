"""Applies accelerate-kt's patches when Accelerate is imported.

Every Python process runs this at startup, so it imports nothing that is not loaded already. It also decides whether
the release is supported, because `accelerate_kt` itself may not import on any other.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

SUPPORTED = ((1, 14), (1, 15), (1, 16))  # `make rebase` rewrites this
# Patched modules that `import accelerate` does not load.
COMMANDS = ("accelerate.commands.launch", "accelerate.commands.env")
LOADING, CONFIGURATION = "transformers.modeling_utils", "transformers.configuration_utils"
# With KT on, these are patched once imported, since a script may build its model before it makes an `Accelerator`.
FOR_LOADING = {LOADING: "transformers.loading", CONFIGURATION: "transformers.configuration", "peft": "peft_dropout"}
uses_kt = False  # set by an `Accelerator` that was given a plugin
_waiting: "dict[str, list[Callable[[], None]]]" = {}  # by module


class _PatchingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        if module.__name__ == "accelerate" or module.__name__ in COMMANDS:
            _patch_accelerate()
        elif _loads_models(module.__name__):
            _patch_loading(module.__name__)
        for patch in _waiting.get(module.__name__, ()):
            patch()

    def get_code(self, name: str) -> "CodeType":
        # `python -m` runs this code in `__main__`, out of the patches' reach. Send it to the patched module.
        return compile(f"from {name} import main; raise SystemExit(main())", name, "exec")


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not (name == "accelerate" or name in COMMANDS or name in _waiting or _loads_models(name)) or disabled():
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def once_imported(module: str, patch: "Callable[[], None]") -> None:
    """Call `patch` now if `module` has been imported, or else right after it is. `patch` must be safe to repeat."""
    if module in sys.modules:
        patch()
    elif patch not in _waiting.setdefault(module, []):
        _waiting[module].append(patch)


def _patch_accelerate() -> None:
    if release() in SUPPORTED:
        from accelerate_kt.patching.series import patch_loaded_modules

        patch_loaded_modules()
    else:
        add_unsupported_notice()


def _loads_models(module: str) -> bool:
    return module in FOR_LOADING and (uses_kt or _is_set("ACCELERATE_USE_KT"))


def _patch_loading(module: str) -> None:
    import accelerate  # noqa: F401

    if release() in SUPPORTED:
        from accelerate_kt.patching.patch import activate

        activate(FOR_LOADING[module])


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on", "y", "t")


def disabled() -> bool:
    """Whether the user has switched the whole fork off."""
    return _is_set("ACCELERATE_KT_DISABLE")


def _version() -> str:
    return getattr(sys.modules["accelerate"], "__version__", "")


def release() -> "tuple[int, ...]":
    """Return the imported Accelerate's major and minor version, or () for a `.postN`, which is a fork's copy."""
    return () if ".post" in _version() else tuple(int(part) for part in _version().split(".")[:2] if part.isdigit())


def add_unsupported_notice() -> None:
    """Make `Accelerator()` on an unsupported release warn, or raise if it is asked for host experts."""
    import functools
    import warnings

    accelerator = getattr(sys.modules["accelerate"], "Accelerator", None)
    if accelerator is None or hasattr(accelerator.__init__, "has_warned"):
        return
    original, oldest, (major, minor) = accelerator.__init__, SUPPORTED[0], SUPPORTED[-1]
    message = (
        f"accelerate-kt does not support Accelerate {_version()}, so none of its features are on. "
        f"Run `pip install 'accelerate>={oldest[0]}.{oldest[1]},<{major}.{minor + 1}'`, or `accelerate-kt doctor`."
    )

    @functools.wraps(original)
    def init(*args: "Any", kt_config: "Any" = None, **kwargs: "Any") -> None:
        if kt_config is not None or _is_set("ACCELERATE_USE_KT"):
            raise RuntimeError(message)
        if not vars(init)["has_warned"]:
            vars(init)["has_warned"] = True
            warnings.warn(message, stacklevel=2)
        original(*args, **kwargs)

    vars(init)["has_warned"] = False
    accelerator.__init__ = init


def register() -> None:
    """Install the import hook. Safe to repeat."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
