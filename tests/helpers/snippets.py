"""Find the Python snippets of a page, and run one with the names that its reader already has."""

import contextlib
import functools
import re
import textwrap

import accelerate
import torch
from accelerate.utils import KTransformersPlugin

import accelerate_kt
from helpers.models import VOCAB, build


def snippets_in(page):
    """Return a page's Python snippets by line number, each padded so that a traceback points into the page."""
    text = page.read_text("utf-8")
    found = re.finditer(r"(?ims)^ *```+ *(?:python3?|py)\b.*?\n(.*?)^ *```", text)
    lines = ((text.count("\n", 0, match.start(1)), match[1]) for match in found)
    return {above + 1: "\n" * above + textwrap.dedent(code) for above, code in lines}


def needs_ranks(code):
    return bool(re.search("FullySharded|context_parallel", code))


class _Script:
    """The script into which a reader pastes the snippet. Each part is made only if the snippet uses it."""

    def __init__(self, code, folder):
        self._code, self.folder = code, folder
        self._is_prepared = "accelerator." in code and not re.search(r"Accelerator\(|\.prepare\(", code)
        if self._is_prepared:
            self.model = self.accelerator.prepare(self.model)

    @functools.cached_property
    def accelerator(self):
        splits = "context_parallel" in self._code
        sharding = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if needs_ranks(self._code) else None
        return accelerate.Accelerator(
            kt_config=KTransformersPlugin(enabled=True),
            fsdp_plugin=sharding,
            parallelism_config=accelerate.ParallelismConfig(cp_size=2) if splits else None,
        )

    @functools.cached_property
    def model(self):
        model = build("granite")
        if "_kt_wrappers" in self._code:  # which kt-kernel sets; tests/environments/downstream has the real ones
            model._kt_wrappers = [layer.block_sparse_moe for layer in model.model.layers]
        return model

    @functools.cached_property
    def optimizer(self):
        optimizer = torch.optim.AdamW(self.model.parameters())
        return self.accelerator.prepare(optimizer) if self._is_prepared else optimizer

    @functools.cached_property
    def batch(self):
        ids = torch.randint(VOCAB, (2, 8), generator=torch.Generator().manual_seed(0))
        return {"input_ids": ids, "labels": ids.clone()}


class _Names(dict):
    def __init__(self, script):
        super().__init__(accelerate=accelerate, accelerate_kt=accelerate_kt, torch=torch)
        self._sources = script, accelerate

    def __missing__(self, name):
        for source in self._sources:
            if name in dir(source) and not name.startswith("_"):
                return getattr(source, name)
        raise KeyError(name)


def run_snippet(code, page, folder):
    with contextlib.chdir(folder):
        exec(compile(code, str(page), "exec"), _Names(_Script(code, str(folder))))
