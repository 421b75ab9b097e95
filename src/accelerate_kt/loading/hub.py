"""Finding a model's files, here or on the Hub, and building it on the meta device, with errors that say what to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CONFIG, MODELOPT_CONFIG = "config.json", "hf_quant_config.json"
# Published models that have the architecture of another, under a `model_type` that Transformers does not know.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


def config_file(name: str) -> Path:
    """Return the config.json of a folder or a model on the Hub, and download nothing else. `name` may be the file."""
    path = Path(name).expanduser()
    if path.is_dir() and not (path / CONFIG).is_file():
        raise ValueError(f"The folder {name} has no {CONFIG}. For an adapter, give its base model.")
    if path.exists():
        return path / CONFIG if path.is_dir() else path
    with _hub_errors(name, f"Give a folder that holds its {CONFIG}."):
        if isinstance(cached := try_to_load_from_cache(name, CONFIG), str):
            return Path(cached)
        get_hf_file_metadata(hf_hub_url(name, CONFIG))  # fails at once, where a download would keep retrying
        return Path(hf_hub_download(name, CONFIG))


def folder_of(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Return a model's folder. For one on the Hub, download the top-level files that match `patterns`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    with _hub_errors(name, "Give a folder that holds its files."):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


@contextmanager
def _hub_errors(name: str, if_offline: str) -> Iterator[None]:
    """Turn the Hub's errors into a `ValueError` with a remedy."""
    try:
        yield
        return
    except errors.HFValidationError:
        problem = "is no folder or file here, and not a name for a model on the Hub."
    except errors.GatedRepoError:
        problem = "is gated. Ask for access on the Hub, then run `hf auth login`."
    except errors.RepositoryNotFoundError:
        problem = "is no folder here, and no model on the Hub. Check the name; for a private one, run `hf auth login`."
    except errors.LocalEntryNotFoundError:
        problem = f"is no folder here, is not in the cache, and the Hub cannot be reached. {if_offline}"
    except errors.EntryNotFoundError:
        problem = f"has no {CONFIG} on the Hub. For an adapter, give its base model."
    except errors.HfHubHTTPError as error:
        problem = f"is no folder here, and the Hub answers {error.response.status_code} for it. Check the name."
    except Exception as error:  # from whichever HTTP library the Hub's client uses
        problem = f"is no folder here, and the Hub cannot be reached ({type(error).__name__}). {if_offline}"
    raise ValueError(f"{name} {problem}")


def with_known_type(config: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a config.json with the `model_type` under which Transformers has its architecture."""
    from transformers import CONFIG_MAPPING

    stated = config.get("model_type")
    is_alias = isinstance(stated, str) and stated in _SAME_AS and stated not in CONFIG_MAPPING
    return config | {"model_type": _SAME_AS[config["model_type"]]} if is_alias else config


def is_known(config: dict[str, Any]) -> bool:
    """Whether Transformers has the architecture that the contents of a config.json describe."""
    from transformers import CONFIG_MAPPING

    return with_known_type(config).get("model_type") in CONFIG_MAPPING


def config_in(file: Path) -> "PreTrainedConfig":
    """Read a config.json, without ever running remote code."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    try:
        stated, _ = PreTrainedConfig.get_config_dict(file)
        if (known := with_known_type(stated)) is not stated:
            return CONFIG_MAPPING[known["model_type"]].from_dict(known)
        return AutoConfig.from_pretrained(file, trust_remote_code=False)
    except Exception as error:  # each family checks its fields in its own way
        raise ValueError(f"Transformers cannot read {file}: {_first_sentence(error)}") from None


def meta_models(config: "PreTrainedConfig") -> Iterator[nn.Module]:
    """Build on the meta device each architecture that `config` names, then its causal language model (text only)."""
    import transformers

    named = [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]
    dtype = config.dtype or config.get_text_config().dtype  # building overwrites each part's with this
    makers: list[Callable[..., nn.Module]] = [partial(each._from_config, dtype=dtype) for each in named]
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        makers.append(lambda config: transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False))
    for make in makers:
        try:
            with torch.device("meta"):
                model = make(config)
        except Exception as error:
            raise ValueError(f"Transformers cannot build this {config.model_type}: {_first_sentence(error)}") from None
        yield model


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".") + "."
