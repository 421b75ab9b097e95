"""The names under which Accelerate, Transformers, PEFT and we store weights and training state."""

import json
from pathlib import Path
from typing import NamedTuple

from accelerate.utils.constants import FSDP_MODEL_NAME, MODEL_NAME, OPTIMIZER_NAME, SAFE_MODEL_NAME

from accelerate_kt.utils.paths import require_inside

TRAINER_OPTIMIZER = f"{OPTIMIZER_NAME}.pt"
TRAINER_STATE = "trainer_state.json"
RANDOM_STATE = "random_states_0.pkl"  # rank 0's
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")


class ModelFiles(NamedTuple):
    """The file names of a whole model: one file, or numbered shards and their index."""

    stem: str
    suffix: str
    variant: str | None = None

    @property
    def single(self) -> str:
        return f"{self.stem}{self._tag}{self.suffix}"

    @property
    def index_file(self) -> str:
        return f"{self.stem}{self.suffix}.index{self._tag}.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self.stem}{self._tag}-{number:05d}-of-{count:05d}{self.suffix}"

    def of_model(self, index: int) -> str:
        """Return the single file's name for the model that was prepared with this index."""
        return self._replace(stem=_numbered(self.stem, index)).single

    def found_in(self, folder: Path) -> list[Path]:
        """Return the single file and the shards that exist in `folder`, without the index."""
        shards = f"{self.stem}{self._tag}-?????-of-?????{self.suffix}"
        return sorted([*folder.glob(self.single), *folder.glob(shards)])

    @property
    def _tag(self) -> str:
        return "" if self.variant is None else f".{self.variant}"


SAFE, PICKLED = ModelFiles(SAFE_MODEL_NAME, ".safetensors"), ModelFiles(MODEL_NAME, ".bin")
# For a checkpoint's weights that are not a whole model, or that lie beside one.
TRAINED = {files: files._replace(stem="trained_weights") for files in (SAFE, PICKLED)}
TRAINED_WEIGHTS = TRAINED[SAFE].single


def read_index(path: Path) -> dict[str, str]:
    """Read which shard holds each tensor."""
    try:
        shards = dict(json.loads(path.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read: {error!r}. Restore it from a good copy.") from error
    require_inside(dict.fromkeys(map(str, shards.values())), path)
    return {name: str(shard) for name, shard in shards.items()}


class FsdpFiles(NamedTuple):
    """The names of one state in upstream's two FSDP layouts."""

    sharded: str  # a folder
    full: str


def fsdp_files(kind: str, index: int = 0) -> FsdpFiles:
    """Return the names for the `model` or `optimizer` with this index. One process also uses an optimizer's `full`."""
    stem = FSDP_MODEL_NAME if kind == "model" else OPTIMIZER_NAME
    return FsdpFiles(f"{stem}_{index}", f"{_numbered(stem, index)}.bin")


def data_order_file(rank: int) -> str:
    """Return the name of the file with this rank's data loader states."""
    return f"data_order_{rank}.bin"


def custom_state_file(index: int) -> str:
    """Return the name of the file for an object given to `register_for_checkpointing`."""
    return f"custom_checkpoint_{index}.pkl"


def _numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}" if index else stem
