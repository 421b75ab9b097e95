"""The weights' files that upstream's `save_state` writes in one plain process."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import fsdp2_canonicalize_names
from torch import Tensor, nn

from accelerate_kt.checkpoints import manifest
from accelerate_kt.experts.contents import decoded
from accelerate_kt.overriding import overridden
from accelerate_kt.weight_files import SAFE, TRAINED

States = list[dict[str, Any]]


@contextmanager
def leaving_out(accelerator: Any, left_out: Collection[Tensor], draft: Path, folder: Path) -> Iterator[None]:
    """Around upstream's call. A file that lacks weights, or that would replace a saved model, gets another name."""
    parameters = set(left_out)
    dropped: dict[int, Tensor] = {}
    is_partial: list[bool] = []

    def before_hooks(models: list[nn.Module], states: States, path: str) -> None:
        for model, state in zip(models, states, strict=False):
            names = [name for name, p in model.named_parameters(remove_duplicate=False) if p in parameters]
            entries = fsdp2_canonicalize_names(state)
            for name in fsdp2_canonicalize_names(dict.fromkeys(names)).keys() & entries.keys():
                dropped[id(entries[name])] = entries[name]

    def after_hooks(models: list[nn.Module], states: States, path: str) -> None:
        """They may have moved, renamed or replaced entries."""
        for state in states:
            names = [name for name, value in state.items() if id(value) in dropped]
            is_partial.append(bool(names))
            for name in names:
                del state[name]
            state.update({name: decoded(value) for name, value in state.items() if isinstance(value, Tensor)})

    own: list[Callable[..., None]] = list(accelerator._save_model_state_pre_hook.values())
    with overridden(accelerator, _save_model_state_pre_hook=dict(enumerate([before_hooks, *own, after_hooks]))):
        yield
    for index, lacks_weights in enumerate(is_partial):
        for files, trained in TRAINED.items():
            if (path := draft / files.of_model(index)).exists() and (lacks_weights or _holds_a_model(folder)):
                path.rename(draft / trained.of_model(index))


def _holds_a_model(folder: Path) -> bool:
    """Other than the weights of an earlier checkpoint, which this one is meant to replace."""
    names = {name for files in TRAINED for name in (files.single, files.index_file) if (folder / name).exists()}
    if earlier := manifest.earlier_in(folder):
        return bool(names - earlier["files"].keys())
    is_upstreams = (folder / "random_states_0.pkl").exists() and not (folder / "config.json").exists()
    return bool(names) and not (is_upstreams and SAFE.index_file not in names)
