"""From a model's name or folder to the model on the meta device. Only `config.json` is read."""

import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from torch import nn

_CONFIG = "config.json"


def read_config(model: str) -> Any:
    from transformers import AutoConfig

    file = _config_file(model)
    try:
        config = AutoConfig.from_pretrained(file, trust_remote_code=False)
    except Exception as error:  # each family checks its fields in its own way
        raise ValueError(f"Transformers cannot read {file}: {_first_sentence(error)}") from None
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise ValueError(
            f"{model} is quantised, and host experts must be fp32, bf16 or fp16. To estimate it dequantised, give a "
            f"copy of its {_CONFIG} without `quantization_config`."
        )
    return config


def build(config: Any) -> nn.Module:
    import transformers

    named = (getattr(transformers, name, None) for name in config.architectures or ())
    model_class = next(filter(None, named), None)
    try:
        with torch.device("meta"):
            return model_class(config) if model_class else transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:
        raise ValueError(f"Transformers cannot build this {config.model_type}: {_first_sentence(error)}") from None


def _config_file(model: str) -> str:
    path = Path(model).expanduser()
    if path.is_dir() and not (path / _CONFIG).is_file():
        raise ValueError(f"The folder {model} has no {_CONFIG}. For an adapter, give its base model.")
    if path.exists():
        return os.fspath(path / _CONFIG if path.is_dir() else path)
    try:
        if isinstance(cached := try_to_load_from_cache(model, _CONFIG), str):
            return cached
        get_hf_file_metadata(hf_hub_url(model, _CONFIG))  # fails at once, where a download would keep retrying
        return hf_hub_download(model, _CONFIG)
    except errors.HFValidationError:
        problem = "is no folder or file here, and not a name for a model on the Hub"
    except errors.GatedRepoError:
        problem = "is gated. Ask for access on the Hub, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "is no folder here, and no model on the Hub. Check the name; for a private one, run `hf auth login`"
    except errors.EntryNotFoundError:
        problem = f"has no {_CONFIG} on the Hub. For an adapter, give its base model"
    except errors.HfHubHTTPError as error:
        problem = f"is no folder here, and the Hub answers {error.response.status_code} for it. Check the name"
    except Exception as error:  # from whichever HTTP library the Hub's client uses
        problem = (
            f"is no folder here, and the Hub cannot be reached ({type(error).__name__}). Give a folder that holds "
            f"its {_CONFIG}"
        )
    raise ValueError(f"{model} {problem}.")


def _first_sentence(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".") + "."
