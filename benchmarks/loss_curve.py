"""Compare the loss curve on two ranks with KT on against one process of stock Transformers and PEFT."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from accelerate import Accelerator

import granite

STEPS, RANKS, TOKENS = 10, 2, 256
ALLOWED = 0.005


def curve(accelerator=None):
    model, optimizer = accelerator.prepare(*granite.load()) if accelerator else granite.load()
    losses = []
    for ids in granite.batches(STEPS, RANKS, TOKENS // RANKS):
        if accelerator:
            loss = granite.step(model, optimizer, ids[accelerator.process_index][None], accelerator)
            losses.append(accelerator.reduce(loss, "mean").item())
        else:
            losses.append(granite.step(model, optimizer, ids).item())
    return losses


def run_rank(result_file):
    accelerator = Accelerator()
    losses = curve(accelerator)
    if accelerator.is_main_process:
        Path(result_file).write_text(json.dumps(losses))
    accelerator.end_training()


def compare():
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "losses.json")
        launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--use_kt", f"--num_processes={RANKS}"]
        subprocess.run([*launch, __file__, result_file], check=True)
        ours = json.loads(result_file.read_text())
    stock = curve()
    gaps = [abs(our / their - 1) for our, their in zip(ours, stock, strict=True)]
    print("| Step | Stock, one process | accelerate-kt, two ranks | Gap |\n|---|---|---|---|")
    for step, (their, our, gap) in enumerate(zip(stock, ours, gaps, strict=True), 1):
        print(f"| {step} | {their:.5f} | {our:.5f} | {gap:.4%} |")
    if not all(gap <= ALLOWED for gap in gaps):
        raise SystemExit(f"The curves are more than {ALLOWED:.1%} apart.")


if __name__ == "__main__":
    run_rank(sys.argv[1]) if len(sys.argv) > 1 else compare()
