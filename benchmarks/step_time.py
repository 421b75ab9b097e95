"""Time and peak memory of a training step on the CPU: our engine beside stock Transformers and PEFT."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin

import granite

STOCK, OURS = "stock", "accelerate-kt"


def measure(engine, tokens, steps, threads):
    torch.set_num_threads(threads)
    accelerator = None
    if engine == OURS:
        plugin = KTransformersPlugin(enabled=True, kt_config={"kt_num_threads": threads})
        accelerator = Accelerator(cpu=True, kt_config=plugin)
        model, optimizer = accelerator.prepare(*granite.load())
    else:
        model, optimizer = granite.load()
    seconds = []
    for ids in granite.batches(1 + steps, 1, tokens):
        start = time.perf_counter()
        loss = granite.step(model, optimizer, ids, accelerator)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return statistics.median(seconds[1:]), peak, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    arguments = parser.parse_args()

    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {threads} threads, fp32\n")
    print("| Tokens | Experts run by | Step | Speed | Peak memory | Last loss |\n|---|---|---|---|---|---|")
    for tokens in arguments.tokens:
        baseline = None
        for engine in (STOCK, OURS):
            # A process for each, so that peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak, loss = process.submit(measure, engine, tokens, arguments.steps, threads).result()
            baseline = baseline or (seconds, peak)
            print(
                f"| {tokens:,} | {engine} | {seconds:.1f} s "
                f"| {baseline[0] / seconds:.2f}x | {peak / 1e9:.1f} GB ({peak / baseline[1]:.0%}) | {loss:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
