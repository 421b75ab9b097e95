"""Tiny checkpoints that every later release must load. To add a set for a new format, leave the old ones and run:

PYTHONPATH=tests python -m helpers.stored_checkpoints FOLDER

Then pack what FOLDER holds as tests/data/checkpoints-format-N.tar.xz.
"""

import json
import sys
from contextlib import chdir, closing
from pathlib import Path

import torch

from helpers.checkpoints import FULL, SHARDED, save_then_go_on
from helpers.epochs import train_epochs
from helpers.models import build
from helpers.ranks import RankPool, ThisProcess
from helpers.trainer import make_trainer

LAYOUTS = {"one-process": (1, None), "full": (2, FULL), "sharded": (2, SHARDED)}
KINDS = [(api, mode, layout) for api in ("state", "trainer") for mode in ("lora", "full") for layout in LAYOUTS]


def options_of(mode):
    return {"kind": "granite", "mode": mode, "experts": 2}


def trainer_on(base, folder, mode, fsdp, **arguments):
    trainer = make_trainer(folder, options_of(mode), **fsdp or {}, **arguments)
    trainer.model.load_state_dict(torch.load(base))
    return trainer


def save(folder, api, mode, layout):
    base, name, fsdp = folder / f"base-{mode}.bin", f"{api}-{mode}-{layout}", LAYOUTS[layout][1]
    if api == "state":
        save_then_go_on(folder / name, options_of(mode), fsdp, base=base)
    else:
        with chdir(folder):  # Trainer stores the path that it is given
            trainer_on(base, name, mode, fsdp, max_steps=1).train()


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    for mode in ("lora", "full"):  # stored too, since a seed gives other weights on other CPUs
        torch.save(build(**options_of(mode)).state_dict(), folder / f"base-{mode}.bin")
    (seen,) = ThisProcess().run(train_epochs, folder / "epochs", "shuffled", save_at={4})
    (folder / "epochs" / "batches.json").write_text(json.dumps([ids for ids, *_ in seen]))
    with closing(RankPool(2)) as pool:
        for api, mode, layout in KINDS:
            (pool if LAYOUTS[layout][0] > 1 else ThisProcess()).run(save, folder, api, mode, layout)
