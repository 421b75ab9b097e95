"""Update the table of results in docs/benchmarks.md, and plot it. Run this file to redraw the plot alone.

The table is the only record of the figures. It has a row for each measure and a column for each machine.
"""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TABLE = re.compile(r"(?m)^\| Measure \|.*\n(?:\|.*\n)+")
LABELS = ["Measure", "Baseline", "Target"]  # the columns before the machines'


class Result(NamedTuple):
    measure: str
    baseline: str
    ratio: float
    target: str = ""  # such as "≥ 3" or "≤ 0.4"
    figures: str = ""  # ours and the baseline's

    @property
    def cell(self):
        missed = self.target and margin(self.ratio, self.target) < 1
        return f"**{self.ratio:.2f}**" + (f" ({self.figures})" if self.figures else "") + (", missed" if missed else "")


def margin(ratio, target):
    """Return how many times better than its target a ratio is. Below 1, the target is missed."""
    sign, bound = target.split()
    return ratio / float(bound) if sign == "≥" else float(bound) / max(ratio, 0.01)  # an error may round to zero


def read_table(page=PAGE):
    """Return the table's rows, each as a dictionary from column name to cell."""
    header, _, *lines = TABLE.search(page.read_text("utf-8"))[0].splitlines()
    columns, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in (header, *lines))
    return [dict(zip(columns, row, strict=True)) for row in rows]


def record(result, machine, page=PAGE):
    """Write a result into the machine's column. A new measure adds a row, and a new machine adds a column."""
    rows = {row["Measure"]: row for row in read_table(page)}
    cells = dict(zip(LABELS, (result.measure, result.baseline, result.target), strict=True))
    rows.setdefault(result.measure, {}).update(cells | {machine: result.cell})
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows.values())]
    header, *body = (f"| {' | '.join(line)} |\n" for line in lines)
    table = "".join([header, "|---" * len(columns) + "|\n", *body])
    page.write_text(TABLE.sub(lambda _: table, page.read_text("utf-8")), "utf-8")


def plot(page=PAGE):
    """Draw each result's margin over its target, into a PNG beside the page. A range is drawn at its worse end."""
    from matplotlib.figure import Figure
    from PIL import Image

    rows = [row for row in read_table(page) if row["Target"]]
    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, machine in enumerate(list(rows[0])[len(LABELS) :]):
        margins = {
            position: min(margin(float(ratio), row["Target"]) for ratio in row[machine].split("**")[1].split(" to "))
            for position, row in enumerate(rows)
            if row[machine]
        }
        axes.scatter(list(margins.values()), list(margins), marker="osD^vP"[index % 6], alpha=0.8, label=machine)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.set_yticks(range(len(rows)), [f"{row['Measure']} ({row['Target']})" for row in rows])
    axes.set(xlabel="Times better than the target (shaded: missed)", xlim=axes.get_xlim(), ylim=(len(rows), -1))
    axes.axvspan(axes.get_xlim()[0], 1, color="tab:red", alpha=0.12, zorder=0)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(file := page.with_suffix(".png"), dpi=80)
    Image.open(file).quantize(64).save(file, optimize=True)  # a palette keeps the committed file small


if __name__ == "__main__":
    plot()
