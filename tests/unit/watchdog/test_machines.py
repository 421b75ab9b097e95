"""Two launchers on 127.0.0.1, as two machines, and the bytes that pass between ranks."""

import math
import os
import re
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from helpers.commands import ROOT, run
from helpers.models import WIDTH, build
from helpers.ranks import LOOPBACK, free_port
from helpers.training import Record, assert_matches, batch, make_accelerator, prepared, train_plain

PAGE = ROOT / "docs" / "multi-node.md"
SCRIPT = ROOT / "tests" / "helpers" / "interrupted_job.py"
# Which of the page's commands, ranks on each machine, and what is killed.
JOBS = [("accelerate", 1, "both 0"), ("accelerate", 2, "rank 3"), ("torchrun", 1, "launcher 0")]
CAUSES = {"rank": "was killed without warning", "launcher": "has lost its launcher", "both": "(was killed|has lost)"}


def documented_command(launcher, ranks_each):
    blocks = re.findall(r"```bash\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (command,) = [block for block in blocks if f"{launcher} " in block and "srun" not in block]
    return command.replace("--num_processes 2", f"--num_processes {2 * ranks_each}").replace("29500", str(free_port()))


def on_two_machines(folder, command):
    variables = {"HEAD": "127.0.0.1", "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": "", "HF_HOME": folder}
    options = {"cwd": folder, "check": False, "PYTHONPATH": ROOT / "tests"} | variables
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda machine: run("bash", "-c", command, MACHINE=machine, **options), range(2)))


@pytest.mark.commands
@pytest.mark.parametrize(("launcher", "ranks_each", "victim"), JOBS if os.environ.get("ALL_FAULTS") else JOBS[:1])
def test_two_launchers_train_one_model_stop_together_and_resume(tmp_path, launcher, ranks_each, victim):
    def launch():
        command = documented_command(launcher, ranks_each).replace("train.py", f"'{SCRIPT}' {victim}")
        return on_two_machines(tmp_path, command)

    kind, rank = victim.split()
    cause = CAUSES[kind]
    for machine, result in enumerate(launch()):  # which returns once no rank holds its output open
        assert result.returncode != 0
        for own in range(machine * ranks_each, (machine + 1) * ranks_each):
            assert re.search(rf"rank {own} stops\. Rank {rank}, on \S+, {cause}", result.stderr), result.stderr
    assert time.time() - (tmp_path / "struck").stat().st_mtime < 60
    for result in launch():
        assert result.returncode == 0, result.stderr
        assert "stops." not in result.stderr

    records, experts = [], []
    for rank in range(2 * ranks_each):
        (first, _), (rest, held) = (
            torch.load(tmp_path / f"{part}{rank}.pt", weights_only=False) for part in ("first", "second")
        )
        records.append(Record(first.losses + rest.losses, first.norms + rest.norms, first.grads, rest.weights))
        experts.append(held)
    assert_matches(records, train_plain(build("granite", "full", experts=5)))
    assert experts == {1: [6, 4], 2: [4, 4, 2, 0]}[ranks_each]


def bytes_per_token(ranks, experts, chosen, width, size, weight_size, replays=False):
    """The page's formula, for one layer."""
    others = (ranks - 1) * (1 - math.comb(experts - experts // ranks, chosen) / math.comb(experts, chosen))
    forward = 2 * width * size + chosen * (8 + weight_size)
    backward = 2 * width * size + chosen * weight_size
    return others * (forward * (1 + replays) + backward)


def bytes_received():
    """By all of this process's TCP sockets, as Linux counts them."""
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, connection.type) as copy:
            total += struct.unpack_from("Q", copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 128)[0]
    return total


def counted(accelerator, work):
    before = bytes_received()
    accelerator.wait_for_everyone()
    work()
    accelerator.wait_for_everyone()
    return bytes_received() - before


def count_a_layer(tokens, dtype, replays):
    accelerator, model, _ = prepared({"kind": "grouped", "experts": 12})
    experts = model.layers[0].experts
    states, weights = (torch.randn(tokens, width, dtype=dtype, requires_grad=True) for width in (WIDTH, 3))
    arguments = states, torch.rand(tokens, 12).topk(3).indices, weights
    call = (lambda *args: torch.utils.checkpoint.checkpoint(experts, *args, use_reentrant=True)) if replays else experts
    return counted(accelerator, lambda: call(*arguments).sum().backward())


@pytest.mark.parametrize(("size", "dtype", "replays"), [(2, torch.float32, False), (3, torch.bfloat16, True)])
def test_the_formula_for_tokens_matches_the_bytes_on_the_wire(ranks, size, dtype, replays):
    tokens = 20_000
    found = sum(ranks(size).run(count_a_layer, tokens, dtype, replays)) / (size * tokens)
    expected = bytes_per_token(size, 12, 3, WIDTH, dtype.itemsize, dtype.itemsize, replays)
    print(f"{found:.1f} bytes counted, {expected:.1f} by the formula")
    assert found == pytest.approx(expected, rel=0.01)


def count_a_step(frozen):
    accelerator, model = make_accelerator(), build("grouped")
    model.layers[0].ballast = torch.nn.Parameter(torch.zeros(frozen), requires_grad=False)
    model = accelerator.prepare(model)
    return counted(accelerator, lambda: model(input_ids=batch(0), labels=batch(0))["loss"].backward())


def test_frozen_dense_weights_arrive_twice_in_a_step(ranks):
    assert ranks(3).run(count_a_step, 3_000_000) == pytest.approx([2 * (2 / 3) * 4 * 3_000_000] * 3, rel=0.01)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_pages_figures_follow_from_the_formula(size):
    plain, replayed = (58 * bytes_per_token(size, 256, 8, 7168, 2, 4, replays) for replays in (False, True))
    dense = 2 * (size - 1) / size * 17e9 * 2
    per_token = f"{plain / 1e6:.1f} MB | {replayed / 1e6:.1f} MB"
    per_step = f"{4096 * replayed / 1e9:.0f} GB | {dense / 1e9:.0f} GB"
    assert f"| {size} | {per_token} | {per_step} |" in PAGE.read_text("utf-8")
