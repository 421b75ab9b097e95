"""Rewrite the tables of settings, feature pairs and popular models from the code. Run it with `make docs`."""

import runpy
from pathlib import Path

from accelerate_kt.cli.estimate.memory import Job, estimate
from accelerate_kt.cli.estimate.plan import Machine, fastest, launch_command
from accelerate_kt.cli.estimate.shape import build, shape_of
from accelerate_kt.config.keys import KEYS
from accelerate_kt.config.values import as_text

DOCS = Path(__file__).parent
MARK = "<!-- `make docs` writes the rest of this page. -->\n"
KERNEL_NOTE = """\
These are checked and passed on to [kt-kernel](kt-kernel.md), which sets their defaults. The fork's engine ignores them
with a notice. In particular, `kt_lora_rank` adds no adapter there, so use PEFT's `LoraConfig`.

"""


def table(header, rows):
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def key_table(keys):
    rows = []
    for key in keys:
        names = " or ".join(f"`{name}`" for name in (key.name, *key.aliases))
        default = "" if key.default is None else f"; default {as_text(key.default)}"
        rows.append([names, f"`--{key.option}`", f"`{key.variable}`", f"{key.kind.allowed}{default}", key.help])
    return table(["Key", "Flag", "Variable", "Value", "Meaning"], rows)


def settings():
    ours, kernel = ([key for key in KEYS if (key.reader == "kt-kernel") is wanted] for wanted in (False, True))
    return f"## Keys\n\n{key_table(ours)}\n## Keys that only kt-kernel reads\n\n{KERNEL_NOTE}{key_table(kernel)}"


def pairs():
    listed = runpy.run_path(str(DOCS.parent / "tests" / "helpers" / "pairs.py"))
    features, refused = listed["FEATURES"], listed["REFUSED"]
    verdicts = {pair: "**no**" if pair in refused else "yes" for pair in listed["PAIRS"]}
    columns = list(features)[:-1]
    grid = [
        [f"{number}. {title}", *(verdicts.get((column, row), "") for column in columns)]
        for number, (row, title) in enumerate(features.items(), 1)
    ]
    reasons = [[" with ".join(features[name] for name in pair), reason] for pair, reason in refused.items()]
    header = ["Works with", *(str(number) for number in range(1, len(features)))]
    return f"{table(header, grid)}\n{table(['Refused', 'Why'], reasons)}"


def models():
    rows = []
    for name, (kind, sizes) in runpy.run_path(str(DOCS / "models.py"))["MODELS"].items():
        shape = shape_of(build(kind(**sizes, dtype="bfloat16")))
        weights = shape.dense.count + sum(layer.weights.count for layer in shape.experts)
        memory = 64 if weights < 300e9 else 128
        usual = Job(tokens=8192, gradient_checkpointing=True, chunked_loss=True)
        job = fastest(shape, usual, Machine(memory * 1e9, (24e9,)), {"gradient_checkpointing", "chunked_loss"})
        needs = estimate(shape, job, has_gpu=True)
        sizes = [f"{size / 1e9:.0f}" if size else "" for size in (needs.host_needed, needs.gpu_needed, needs.disk)]
        offloads = "yes" if job.offload_activations else ""
        rows.append([name, f"{weights / 1e9:,.0f}B", str(memory), *sizes, offloads, f"`{launch_command(job)}`"])
    return table(["Model", "Weights", "Machine", "Host", "GPU", "Disk", "Offload activations", "Command"], rows)


def pages():
    tables = {DOCS / "settings.md": settings(), DOCS / "tested.md": pairs(), DOCS / "planning.md": models()}
    return {page: f"{page.read_text('utf-8').split(MARK)[0]}{MARK}\n{text}" for page, text in tables.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
