"""Shares a machine's cores between its ranks, and binds each rank to a NUMA node."""

import os
import socket
from contextlib import suppress

import psutil

from accelerate_kt.distributed.groups import Ranks
from accelerate_kt.utils.limits import Cpus, allowed_cpus, default_threads, local_ranks, numa_nodes, physical_cores

_neighbors: list[Cpus] = []  # the CPUs that each rank of this machine was started with, once they have met
_bound_from: dict[Cpus, Cpus] = {}  # the CPUs that we bound this rank to, and those that it had before


def meet_neighbors(ranks: Ranks) -> None:
    """Learn whether this machine's ranks share their CPUs, or a launcher has bound each. Every rank must call it."""
    machine = socket.gethostname()
    _neighbors[:] = [cpus for name, cpus in ranks.all_gather((machine, _given_cpus())) if name == machine]


def take_cores() -> int:
    """Bind this rank to one NUMA node, as far as an even split allows, and return how many threads it should run.

    Linux puts memory beside the thread that first writes it, so this comes before the experts are read.
    """
    given = _given_cpus()
    ranks = _neighbors if given in _neighbors else [given] * local_ranks()
    nodes = numa_nodes(given)
    if len(nodes) < 2 or local_ranks() % len(nodes) or ranks != [given] * local_ranks():
        return default_threads(given, ranks)
    # Equal parts are the nodes themselves, unless a scheduler has given the job more of one node than of another.
    cores = [core for node in nodes for core in physical_cores(node)]
    part = int(os.environ.get("LOCAL_RANK", "0")) * len(nodes) // local_ranks()
    own = Cpus().union(*cores[part * len(cores) // len(nodes) : (part + 1) * len(cores) // len(nodes)])
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, own)
    _bound_from[own] = given
    return default_threads(own, [own] * (local_ranks() // len(nodes)))


def nodes_spanned() -> int:
    """Return how many NUMA nodes this rank runs on. A rank that `take_cores` has bound counts as being on one."""
    return 1 if allowed_cpus() in _bound_from else max(1, len(numa_nodes(allowed_cpus())))


def _given_cpus() -> Cpus:
    """Return the CPUs that this rank had before we bound it."""
    return _bound_from.get(cpus := allowed_cpus(), cpus)
