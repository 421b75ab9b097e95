"""Finds the cores and memory that this process may use. The doctor runs this file without the package."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import psutil

Cpus = frozenset[int]  # logical CPUs, as Linux numbers them
_ROOT = Path("/")


def local_ranks() -> int:
    """Return how many ranks run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def allowed_cpus() -> Cpus:
    """Return the logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(psutil.cpu_count(logical=False) or 1))


def physical_cores(cpus: Cpus) -> list[Cpus]:
    """Group logical CPUs by the core that they share, in the order of their numbers."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault(_core_of(cpu), set()).add(cpu)
    return list(map(frozenset, cores.values()))


def _core_of(cpu: int) -> str:
    return _read(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def numa_nodes(cpus: Cpus) -> list[Cpus]:
    """Group logical CPUs by NUMA node."""
    folders = sorted(_ROOT.glob("sys/devices/system/node/node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [cpus & {int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} for folder in folders]
    return [node for node in nodes if node]


def default_threads(own: Cpus | None = None, ranks: Sequence[Cpus] = ()) -> int:
    """Return how many threads a rank should run: its share of its physical cores, and of any CPU quota.

    `own` holds its CPUs, and `ranks` those of each rank on this machine, itself included. Both default to this
    process's.
    """
    own = own or allowed_cpus()
    ranks = ranks or [own] * local_ranks()
    core_of = {cpu: _core_of(cpu) for cpu in own.union(*ranks)}
    users = Counter(core for cpus in ranks for core in {core_of[cpu] for cpu in cpus})
    share = sum(Fraction(1, users[core]) for core in {core_of[cpu] for cpu in own})
    threads = max(1, int(min(share, cpu_quota() / local_ranks())))
    # Launchers set 1 unasked, so only a higher value is the user's own limit.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(threads, int(limit)) if limit.isdigit() and int(limit) > 1 else threads


def cpu_quota() -> float:
    """Return how many cores' worth of time the control groups allow, or infinity."""
    pairs = [_read(folder / "cpu.max").split() for folder in _control_groups("")]
    pairs += [
        [_read(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")] for folder in _control_groups("cpu")
    ]
    return min((int(pair[0]) / int(pair[1]) for pair in pairs if pair and pair[0].isdigit()), default=math.inf)


def host_memory(with_swap: bool = False) -> float:
    """Return the bytes of memory that this process may use, within the limits of its container or Slurm job."""
    memory = min(psutil.virtual_memory().total, _limit("", "memory.max"), _limit("memory", "memory.limit_in_bytes"))
    if not with_swap:
        return memory
    swap = min(psutil.swap_memory().total, _limit("", "memory.swap.max"))
    return min(memory + swap, _limit("memory", "memory.memsw.limit_in_bytes"))


def room_for_files() -> float:
    """Return this rank's share of the memory that the page cache can have now, if the other ranks take what it does."""
    own = psutil.Process().memory_info()
    anonymous = own.rss - getattr(own, "shared", 0)
    return min(psutil.virtual_memory().available / local_ranks(), host_memory() / local_ranks() - anonymous)


def _limit(controller: str, file: str) -> float:
    values = (_read(folder / file) for folder in _control_groups(controller))
    return min((int(value) for value in values if value.isdigit()), default=math.inf)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its parents, whose limits hold too. v2 is controller ""."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (_ROOT / "sys/fs/cgroup" / controller / each for each in (path, *path.parents))


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text("utf-8").strip()
    return ""
