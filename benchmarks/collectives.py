"""Count the tensor shapes, bytes and XLA compilations of object collectives: torch's, upstream's for Neuron, ours.

Run it with `make benchmark-collectives`.
"""

import argparse
import os
import sys
import time
from pathlib import Path

# Before torch-xla is imported: it would otherwise ask a cloud metadata server whether this is a TPU.
os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from accelerate.utils import DistributedType, operations

from helpers.ranks import RankPool
from helpers.traffic import Traffic, payload_sizes
from helpers.xla_link import compilations, join_job, linked

UNPADDED, UPSTREAM, OURS = "torch, unpadded", "upstream on Neuron", "accelerate-kt"


def choose(operation, implementation):
    os.environ["ACCELERATE_PAD_OBJECT_COLLECTIVES"] = "1" if implementation == OURS else "0"
    if implementation == UPSTREAM:
        return getattr(operations, f"_neuron_{operation}").__wrapped__
    return getattr(operations, operation)


def measure_on_gloo(operation, implementation, sizes):
    join_job(DistributedType.MULTI_CPU, torch.device("cpu"))
    collective = choose(operation, implementation)
    with Traffic() as traffic:
        for size in sizes:
            collective([bytes(size)])
    start = time.perf_counter()  # a second pass, since recording is slow
    for size in sizes:
        collective([bytes(size)])
    return len(traffic.shapes), traffic.bytes, (time.perf_counter() - start) / len(sizes)


def measure_on_xla(operation, implementation, sizes):
    """Count compilations for the first half of the payloads, and for the second."""
    collective = choose(operation, implementation)
    counts = []
    with linked(DistributedType.MULTI_NEURON):
        for half in (sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]):
            before = compilations()
            for size in half:
                collective([bytes(size)])
            counts.append(compilations() - before)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--payloads", type=int, default=1000, help="log-uniform from 10 B to 1 MB")
    parser.add_argument("--xla-payloads", type=int, default=200, help="the same, for the count of compilations")
    options = parser.parse_args()

    print("| Operation | Implementation | Shapes | MB per rank | ms per call | Compilations: first half | second |")
    print("|---|---|---|---|---|---|---|")
    for operation in ("gather_object", "broadcast_object_list"):
        for implementation in (UNPADDED, UPSTREAM, OURS):
            pool = RankPool(2)  # new processes, so that no row finds another's graphs compiled
            try:
                case = operation, implementation
                shapes, sent, seconds = pool.run(measure_on_gloo, *case, payload_sizes(options.payloads))[0]
                first = second = "-"  # over gloo, torch keeps its bytes on the host
                if implementation != UNPADDED:
                    first, second = pool.run(measure_on_xla, *case, payload_sizes(options.xla_payloads))[0]
            finally:
                pool.close()
            cells = f"`{operation}`", implementation, shapes, f"{sent / 1e6:.0f}", f"{seconds * 1e3:.1f}", first, second
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
