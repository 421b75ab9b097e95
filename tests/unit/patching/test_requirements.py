"""A library that loses a name that we need makes us refuse the feature, with its version."""

import importlib
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bitsandbytes
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin

from accelerate_kt.patching import checks
from accelerate_kt.patching.requirements import RECORD, Feature, has, sets
from helpers.commands import ROOT
from helpers.models import build
from helpers.trainer import make_trainer
from tools import uses


def test_the_record_is_complete():
    assert uses.problems(uses.uses()) == []


def test_the_installed_libraries_have_every_recorded_name():
    assert uses.gone() == []


@pytest.mark.parametrize("feature", Feature, ids=lambda feature: feature.name)
def test_every_feature_is_checked_somewhere(feature):
    assert any(f"require(Feature.{feature.name})" in file.read_text("utf-8") for file in (ROOT / "src").rglob("*.py"))


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("model._novel", "`_novel` is not recorded"),
        ("model._novel = 1", "`_novel` is not recorded"),
        ("NAME = '_novel'", "`_novel` is not recorded"),
        ("hasattr(model, 'novel')", "`novel` is not recorded"),
        ("overridden(model, novel=1)", "`novel` is not recorded"),
        ("from peft.tuners.lora import Novel", "`Novel` is not recorded"),
        ("from torch._utils import novel", "`novel` is not recorded"),
        ("class Ours(Theirs):\n def _novel(self): ...", "`_novel` is not recorded"),
        ("getattr(model, '_orig_mod', model)", "`_orig_mod` is read with a default"),
        ("NAME = '_orig_mod'\nvars(model).get(NAME)", "`_orig_mod` is read with a default"),
    ],
)
def test_a_new_use_is_noticed(code, complaint):
    (found,) = [line for line in uses.problems(list(uses.uses_in(code, "new.py"))) if line.startswith("new.py")]
    assert complaint in found


@pytest.fixture
def rename(monkeypatch):
    """Makes the source of an imported library look as if a module had renamed a name."""

    def rename(module, name):
        source_of, text = checks._source_of, Path(importlib.import_module(module).__file__).read_text("utf-8")
        renamed = re.sub(rf"\b{name}\b", f"{name}_now", text) + f"\n# It used to be {name}.\n"
        monkeypatch.setattr(checks, "_source_of", lambda each: renamed if each == module else source_of(each))
        monkeypatch.setattr(checks, "_found_markers", set())

    return rename


def refusal_of(feature, library, name):
    return pytest.raises(
        ImportError, match=rf"{feature} with {library.__name__} {re.escape(library.__version__)}, .*\.{name}\b"
    )


def prepare(model):
    return Accelerator(kt_config=KTransformersPlugin(enabled=True)).prepare(model)


def train_without(name, folder):
    delattr(transformers.Trainer, name)
    with refusal_of(Feature.TRAINER, transformers, name):
        make_trainer(folder, {"kind": "qwen"})


@pytest.mark.parametrize("name", ["_save_checkpoint", "_has_mixed_mesh_grads", "_get_output_dir"])
def test_trainer_renames_a_method(tmp_path, name):
    """In a process in which Trainer has not been patched yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        process.submit(train_without, name, tmp_path).result(120)


def test_peft_renames_a_flag_and_only_lora_is_refused(rename):
    rename("peft.tuners.lora.layer", "_did_swap_in_out_features")
    with refusal_of(Feature.LORA, peft, "_did_swap_in_out_features"):
        prepare(build("qwen", "lora"))
    prepare(build("qwen"))


def test_torch_loses_a_function(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with refusal_of(Feature.HOST_EXPERTS, torch, "_current_graph_task_id"):
        prepare(build("qwen"))


def test_bitsandbytes_renames_a_switch(rename):
    rename("bitsandbytes.nn.modules", "support_avx512bf16_for_cpu")
    with refusal_of(Feature.FOUR_BIT, bitsandbytes, "support_avx512bf16_for_cpu"):
        Accelerator().prepare(bitsandbytes.nn.Linear4bit(64, 64))


def test_a_marker_is_absent_only_while_its_library_still_sets_it(rename):
    model = torch.nn.Linear(1, 1)
    assert (checks.marker(model, "_orig_mod", 7), checks.marker(torch.compile(model), "_orig_mod")) == (7, model)
    rename("torch._dynamo.eval_frame", "_orig_mod")
    with refusal_of("", torch, "_orig_mod"):
        checks.marker(model, "_orig_mod")


@pytest.mark.parametrize("entry", [has, sets])
def test_a_module_that_has_moved_is_missing_unless_the_release_is_too_old_for_it(monkeypatch, entry):
    monkeypatch.setitem(RECORD, Feature.EXPORT, [entry("peft.moved", "name", since="99"), entry("unimported.a", "b")])
    checks.require(Feature.EXPORT)
    monkeypatch.setitem(RECORD, Feature.EXPORT, [entry("peft.moved", "name")])
    with refusal_of(Feature.EXPORT, peft, "moved.name"):
        checks.require(Feature.EXPORT)
