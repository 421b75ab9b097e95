"""Each rank's threads and the memory limit, on made-up machines."""

import os
from types import SimpleNamespace

import pytest

from accelerate_kt.distributed import cpu_affinity
from accelerate_kt.utils import limits

GIB = 2**30
ALL = frozenset(range(128))  # two NUMA nodes of 32 cores. CPUs n and n + 64 share a core.


def both_siblings(numbers):
    return frozenset(cpu for core in numbers for cpu in (core, core + 64))


NODES = [both_siblings(range(32)), both_siblings(range(32, 64))]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file of the made-up machine."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    return write


@pytest.fixture
def start(write, monkeypatch):
    """Starts a rank on each set of CPUs. Returns each one's threads, and the CPUs that it is then bound to."""
    for cpu in ALL:
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 64},{cpu % 64 + 64}")
        write(f"sys/devices/system/node/node{cpu % 64 // 32}/cpu{cpu}", "")
    write("sys/devices/system/node/node2/meminfo", "")  # memory without CPUs
    allowed = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed[os.getpid()], raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: allowed.update({os.getpid(): cpus}), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def start(*given):
        threads, bound = [], []
        for rank, cpus in enumerate(given):
            allowed[os.getpid()] = frozenset(cpus)
            monkeypatch.setattr(cpu_affinity, "_neighbors", [])
            monkeypatch.setattr(cpu_affinity, "_bound_from", {})
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(len(given)))
            job = SimpleNamespace(
                all_gather=lambda own: [("another", ALL), *((own[0], frozenset(each)) for each in given)]
            )
            cpu_affinity.meet_neighbors(job)
            threads.append(cpu_affinity.take_cores())
            bound.append(allowed[os.getpid()])
            again = cpu_affinity.take_cores()  # as for a second model
            assert (again, allowed[os.getpid()]) == (threads[-1], bound[-1])
        return threads, bound

    return start


@pytest.mark.parametrize(
    ("given", "threads", "bound"),
    [
        pytest.param([ALL], [64], None, id="one rank"),
        pytest.param([ALL] * 2, [32] * 2, NODES, id="a rank for each node"),
        pytest.param([ALL] * 4, [16] * 4, [NODES[0]] * 2 + [NODES[1]] * 2, id="two ranks for each node"),
        pytest.param([ALL] * 3, [21] * 3, None, id="ranks that do not divide"),
        pytest.param(
            [both_siblings(range(2, 34))] * 2,
            [16] * 2,
            [both_siblings(range(2, 18)), both_siblings(range(18, 34))],
            id="30 cores of one node and 2 of the other",
        ),
        pytest.param(NODES, [32] * 2, None, id="bound to a node each"),
        pytest.param([NODES[0]] * 2 + [NODES[1]] * 2, [16] * 4, None, id="bound two to a node"),
        pytest.param([NODES[0]] * 2, [16] * 2, None, id="both confined to one node"),
        pytest.param([range(64)], [64], None, id="one sibling of each core"),
        pytest.param([range(64), range(64, 128)], [32] * 2, None, id="a sibling of each core each"),
        pytest.param([{0, 32}] * 4, [1] * 4, [{0}, {0}, {32}, {32}], id="more ranks than cores"),
    ],
)
def test_ranks_share_every_allowed_core_evenly(start, given, threads, bound):
    assert start(*given) == (threads, bound or list(map(frozenset, given)))


def test_the_users_own_limit_holds(start, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert start(ALL)[0] == [3]


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"cpu.max": "900000 100000"}),
        ("0::/pod/job", {"pod/cpu.max": "450000 50000", "pod/job/cpu.max": "max 100000"}),
        ("2:cpu,cpuacct:/not/mounted", {"cpu/cpu.cfs_quota_us": 900000, "cpu/cpu.cfs_period_us": 100000}),
    ],
)
def test_ranks_share_a_cpu_quota(start, write, groups, files):
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert start(ALL, ALL)[0] == [4, 4]


@pytest.mark.parametrize(
    ("groups", "files", "memory", "with_swap"),
    [
        ("0::/", {"memory.max": "max"}, 64, 72),
        ("0::/", {"memory.max": 8 * GIB}, 8, 16),
        (
            "0::/slurm/job_1/step_0/task_0",
            {
                "slurm/job_1/memory.max": 4 * GIB,
                "slurm/job_1/memory.swap.max": 0,
                "slurm/job_1/step_0/memory.max": "max",
                "slurm/job_2/memory.max": GIB,
            },
            4,
            4,
        ),
        (
            "5:cpu:/\n4:memory:/slurm/job_1/step_0\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_1/memory.limit_in_bytes": 4 * GIB,
                "memory/slurm/job_1/memory.memsw.limit_in_bytes": 5 * GIB,
            },
            4,
            5,
        ),
    ],
)
def test_the_tightest_memory_limit_above_a_process_holds(write, monkeypatch, groups, files, memory, with_swap):
    monkeypatch.setattr(limits.psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(limits.psutil, "swap_memory", lambda: SimpleNamespace(total=8 * GIB))
    write("proc/self/cgroup", groups)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
    assert (limits.host_memory(), limits.host_memory(with_swap=True)) == (memory * GIB, with_swap * GIB)
