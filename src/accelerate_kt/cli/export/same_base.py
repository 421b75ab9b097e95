"""Checking the base against the digests that a checkpoint keeps of the weights that it leaves out."""

import torch
from torch import nn
from tqdm import tqdm

from accelerate_kt.cli.export.messages import MERGE_IN_PEFT, OTHER_BASE, some_of
from accelerate_kt.cli.export.outline import outline_for
from accelerate_kt.cli.export.source import Source
from accelerate_kt.loading.layout import Layout
from accelerate_kt.utils.digest import digest_of, local_parts
from accelerate_kt.utils.log import announce
from accelerate_kt.utils.module_names import plain_name


def require_same_base(source: Source, layout: Layout) -> None:
    digests = {plain_name(key): digest for key, digest in source.left_out.items() if ".original_module." not in key}
    if not all(map(layout.keys_of, digests)):
        layout = Layout(layout.base, outline_for(layout.base, dict.fromkeys(digests)), MERGE_IN_PEFT)
    names = tqdm(digests, "Checking the base", unit="tensor", leave=False, delay=1)
    differing = [name for name in names if not _has_digest(layout, name, digests[name])]
    if differing and len(differing) < len(digests) and set(differing) == _quantizable(layout) & digests.keys():
        announce("The base matches, but for its linear layers. Those are taken to have been quantized for training.")
    elif differing:
        was = f" It was `{source.base}`." if source.base else ""
        raise ValueError(
            f"{source.folder} trained on another base than {layout.base.name}: they differ in {some_of(differing)}. "
            f"{OTHER_BASE}{was}"
        )


def _has_digest(layout: Layout, name: str, digest: int) -> bool:
    if not layout.keys_of(name):
        return False
    value = layout.read(name)
    # Digests round to bf16, which does not undo having been loaded in fp16.
    return any(digest_of([local_parts(value.to(dtype))]) == digest for dtype in (value.dtype, torch.float16))


def _quantizable(layout: Layout) -> set[str]:
    """What bitsandbytes replaces as a model loads. The digests are then those of its packed bytes."""
    linear = [path for path, module in layout.model.named_modules() if type(module) is nn.Linear]
    return {f"{path}.weight" for path in linear if not path.endswith("lm_head")}
