"""A merged model's small files. They are the base's, except where the source has those that it trained with."""

import copy
import re
import shutil
from pathlib import Path
from typing import Any

import transformers

from accelerate_kt.cli.export.base import COMPANIONS, Base, sections
from accelerate_kt.cli.export.files import read_json
from accelerate_kt.cli.export.messages import OTHER_BASE
from accelerate_kt.utils.log import announce

_TOKENIZER_SETTINGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"]
_TOKENIZER = [*_TOKENIZER_SETTINGS, "tokenizer*", "vocab.*", "merges.txt"]
_OF_THE_BASES_FILES = ["*.index.json", "adapter_config.json", "kt_*.json", "trainer_state.json"]
# These describe the files, or only the training run.
_THE_BASES = {
    *("architectures", "auto_map", "dtype", "quantization_config", "tie_word_embeddings", "transformers_version"),
    *("_name_or_path", "use_cache", "output_router_logits"),
}


def trained_config(base: Base, source: Path) -> dict[str, Any]:
    """A setting such as `rope_theta` changes the logits, and no tensor."""
    config = copy.deepcopy(base.config)
    if not (source / "config.json").exists():
        return config
    own, now = read_json(source / "config.json"), _with_defaults(source)
    # Of a multimodal model, the text part alone may have trained.
    pairs = list(zip(sections(config), sections(_with_defaults(base.folder)), strict=False))
    while pairs and pairs[0][1].get("model_type") != now.get("model_type"):
        del pairs[0]
    if not pairs:
        raise ValueError(f"{source} is a `{now.get('model_type')}` model, and {base.name} is not. {OTHER_BASE}")
    for (section, before), written, after in zip(pairs, sections(own), sections(now), strict=False):
        names = [name for name in written if name not in _THE_BASES and not name.endswith("_config")]
        if changed := [name for name in names if after.get(name) != before.get(name)]:
            announce(f"Taking {', '.join(changed)} from {source / 'config.json'}, which differs from the base's.")
            section |= {name: written[name] for name in changed}
        for name in ("rope_theta", "rope_scaling") if "rope_parameters" in changed else ():
            section.pop(name, None)  # its older spelling
    return config


def _with_defaults(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return config
    return transformers.CONFIG_MAPPING[config["model_type"]].from_pretrained(folder).to_dict()


def copy_companions(base: Base, source: Path, folder: Path) -> None:
    stale = _found(base.folder, _OF_THE_BASES_FILES)
    files = {name: file for name, file in _found(base.folder, COMPANIONS).items() if name not in stale}
    if (source / "tokenizer_config.json").exists():
        outdated = _found(base.folder, _TOKENIZER_SETTINGS)
        files = {name: file for name, file in files.items() if name not in outdated} | _found(source, _TOKENIZER)
    for name, file in (files | _found(source, ["generation_config.json"])).items():
        _require_own(file)
        shutil.copyfile(file, folder / name)


def _require_own(file: Path) -> None:
    """A link could put any file of this machine into a model that is then published.

    The Hub's cache is made of links, and so is a folder that mirrors another model's.
    """
    target = file.resolve()
    weights = [path.resolve() for path in file.parent.glob("*.safetensors") if path.is_file()]
    homes = {file.parent.resolve(), *(path.parent for path in weights if path.suffix == ".safetensors")}
    if target.parent not in homes and not ("blobs" in target.parts and re.fullmatch("[0-9a-f]{40,64}", target.name)):
        raise ValueError(
            f"{file} is a link to {target}, outside the model's folder. Remove it, or copy the file there."
        )


def _found(folder: Path, patterns: list[str]) -> dict[str, Path]:
    return {file.name: file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
