"""A plain loop over shuffled data that saves and resumes in the middle of an epoch."""

import random

import numpy as np
import torch
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader, IterableDataset

from helpers.checkpoints import FULL, start
from helpers.models import build
from helpers.training import batch, make_accelerator, make_optimizer


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows[torch.randperm(len(self.rows))])


class Shuffler:
    """A sampler that uses both Python's and NumPy's global generator."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(np.random.permutation(random.sample(range(self.count), self.count)).tolist())


def make_loader(data, rows, size):
    if data == "stream":
        return DataLoader(Stream(rows), size)
    if data == "own sampler":
        return DataLoader(rows, size, sampler=Shuffler(len(rows)))
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(rows, size, shuffle=True, **workers if data == "persistent" else {})


def stop_workers(accelerator):
    """The garbage collector would wait five seconds for each."""
    for loader in accelerator._dataloaders:
        loader.base_dataloader._iterator = None


def train_epochs(folder, data, save_at, resume_at=None, break_at=None):
    """Three epochs of three steps, with dropout and a schedule, as scripts write them."""
    set_seed(0)
    settings = DataLoaderConfiguration(
        use_seedable_sampler=data in ("seedable", "stateful"), use_stateful_dataloader=data == "stateful"
    )
    accelerator, model = make_accelerator(dataloader_config=settings), build("grouped", experts=2)
    model.embed.register_forward_hook(lambda module, args, output: torch.dropout(output, 0.3, True))
    set_seed(1, device_specific=True)
    rows, optimizer = batch(0), make_optimizer(model)
    size = 4 // accelerator.num_processes
    loader = make_loader(data, rows, size)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    step, seen = resume_at or 0, []
    if resume_at:
        accelerator.load_state(folder / str(resume_at))
    while step < 9:
        for ids in loader if data == "stateful" or not step % 3 else accelerator.skip_first_batches(loader, step % 3):
            loss = model(input_ids=ids, labels=ids)["loss"]
            accelerator.backward(loss)
            for call in (optimizer.step, schedule.step, optimizer.zero_grad):
                call()
            step += 1
            seen.append((ids.tolist(), loss.item(), random.random(), np.random.rand()))
            if step in save_at:
                accelerator.save_state(folder / str(step))
            if step == break_at:
                break
        if step == break_at:  # as a script does that is told to stop
            accelerator.save_state(folder / str(step))
            break
    stop_workers(accelerator)
    return seen


def save_straight_after_resuming(folder, seen):
    """As a job does that is stopped several times in a row."""

    def job():
        settings = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
        accelerator, *_ = start({"kind": "grouped"}, FULL, dataloader_config=settings)
        return accelerator, accelerator.prepare(DataLoader(range(12), 4 // accelerator.num_processes, shuffle=True))

    def epochs(loader):
        return (ids.tolist() for _ in range(3) for ids in loader)

    accelerator, loader = job()
    batches = epochs(loader)
    for _ in range(seen):
        next(batches)
    accelerator.save_state(folder / "0")
    wanted = [next(batches) for _ in range(4)]
    for number in range(2):
        accelerator, loader = job()
        accelerator.load_state(folder / str(number))
        accelerator.save_state(folder / str(number + 1))
    batches = epochs(loader)
    assert [next(batches) for _ in range(4)] == wanted


def assert_continues(pool, folder, data):
    whole = pool.run(train_epochs, folder, data, save_at={1, 3, 4})
    assert whole[0][0][0] != whole[0][3][0] != whole[0][6][0]
    pool.run(train_epochs, folder, data, (), 4, break_at=7)
    # From the first epoch; its end; the middle of the next; what that resumed epoch wrote; and a loop that was left.
    for step, save_at in [(1, ()), (3, ()), (4, {5}), (5, ()), (7, ())]:
        assert pool.run(train_epochs, folder, data, save_at, step) == [seen[step:] for seen in whole]
