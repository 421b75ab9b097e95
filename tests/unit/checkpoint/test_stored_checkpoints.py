"""What earlier releases saved resumes, and ends where one plain process does."""

import json
import shutil

import pytest
import torch

from helpers.checkpoints import resume
from helpers.commands import ROOT
from helpers.epochs import train_epochs
from helpers.models import build
from helpers.stored_checkpoints import KINDS, LAYOUTS, options_of, trainer_on
from helpers.training import make_optimizer, train_plain

# The last is what that release wrote. "format-1" lacks the format's optional keys.
FORMATS = ("without-manifest", "format-1", "0a3ab2d")


def resume_trainer(base, folder, mode, fsdp):
    trainer = trainer_on(base, folder, mode, fsdp, save_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    return trainer.accelerator.get_state_dict(trainer.model)


@pytest.fixture(scope="module", params=FORMATS)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shutil.unpack_archive(ROOT / "tests" / "data" / f"checkpoints-{request.param}.tar.xz", folder, filter="data")
    return folder


@pytest.mark.parametrize(("api", "mode", "layout"), KINDS)
def test_it_resumes(ranks, stored, api, mode, layout):
    base, folder, (size, fsdp) = stored / f"base-{mode}.bin", stored / f"{api}-{mode}-{layout}", LAYOUTS[layout]
    if api == "state":
        weights = ranks(size).run(resume, folder, options_of(mode), fsdp, base=base)[0].weights
    else:
        weights = ranks(size).run(resume_trainer, base, folder, mode, fsdp)[0]

    model = build(**options_of(mode))
    model.load_state_dict(torch.load(base))
    optimizer = make_optimizer(model, **{"weight_decay": 0} if api == "trainer" else {})
    torch.testing.assert_close(
        dict(weights), dict(train_plain(model, optimizer=optimizer).weights), rtol=1e-4, atol=2e-5
    )


@pytest.mark.parametrize("stored", FORMATS[1:], indirect=True)
def test_the_order_of_the_data_continues(stored):
    seen = train_epochs(stored / "epochs", "shuffled", save_at=(), resume_at=4)
    assert [ids for ids, *_ in seen] == json.loads((stored / "epochs" / "batches.json").read_text())[4:]
