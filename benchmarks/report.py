"""Prints the H100 table of docs/performance.md from h100.csv, and draws that page's chart.

python benchmarks/report.py
"""

import csv
import itertools
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
LEFT, UNIT, LINE, MOST = 210, 70, 18, 7


def lead(row, column):
    """How many times as fast as vLLM."""
    ratio = float(row[column]) / float(row["vllm"])
    return ratio if row["unit"] == "tokens/s" else 1 / ratio


def table(rows):
    yield "| Model | Workload | Unit | ferrule | vLLM | Lead | Share of the limit |"
    yield "|---|---|---|---|---|---|---|"
    for model, group in itertools.groupby(rows, lambda row: row["model"]):
        leads = []
        for row in group:
            leads.append(lead(row, "ferrule"))
            cells = [row[name] for name in ("model", "workload", "unit", "ferrule", "vllm")]
            share = leads[-1] / lead(row, "limit")
            yield f"| {' | '.join(cells)} | {leads[-1]:.2f}x | {share:.0%} |"
        yield f"| **{model}** | **geometric mean** | | | | **{geometric_mean(leads):.2f}x** | |"


def chart(rows):
    width, bottom = LEFT + MOST * UNIT + 20, (len(rows) + 2) * LINE
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield '<g font-family="sans-serif" font-size="12">'
    title = f"Speed over vLLM. Grey is the physical limit, cut off at {MOST}x."
    yield f'<text x="{LEFT}" y="18">{title}</text>'
    for i, row in enumerate(rows):
        y, name = (i + 2) * LINE, f"{row['model']} {row['workload']}"
        yield f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{name}</text>'
        for column, colour in ("limit", "#ddd"), ("ferrule", "#2a6fb0"):
            length = min(lead(row, column), MOST) * UNIT
            yield f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="13" fill="{colour}"/>'
    for times in range(1, MOST + 1):
        x = LEFT + times * UNIT
        yield f'<text x="{x}" y="{bottom + 14}" text-anchor="middle">{times}x</text>'
    yield f'<path d="M{LEFT + UNIT} 30V{bottom}" stroke="#c33"/></g></svg>'


if __name__ == "__main__":
    figures = list(csv.DictReader((HERE / "h100.csv").read_text().splitlines()))
    print(*table(figures), sep="\n")
    (HERE.parent / "docs/h100.svg").write_text("\n".join(chart(figures)) + "\n")
