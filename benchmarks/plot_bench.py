"""Draws the throughput in a report of `cbjax bench --json`. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = ["#1f6fb2", "#e69f00", "#8c8c8c", "#009e73", "#cc79a7"]
GROUP_HEIGHT = 0.8
STYLE = {
    "axes.prop_cycle": plt.cycler(color=COLOURS),
    "font.size": 9,
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "cbjax",  # The same report gives the same ids.
}


def draw(rows: list[dict], title: str) -> plt.Figure:
    """Draws a group of bars for each workload, with one bar for each engine that ran it."""
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    engines = list(dict.fromkeys(row["engine"] for row in rows))
    inches = 1.2 + 0.16 * len(workloads) * len(engines)
    figure, axes = plt.subplots(figsize=(7.5, inches), layout="constrained")
    height = GROUP_HEIGHT / len(engines)
    for index, engine in enumerate(engines):
        engine_rows = [row for row in rows if row["engine"] == engine]
        offset = (index + 0.5) * height - GROUP_HEIGHT / 2
        places = [workloads.index(row["workload"]) + offset for row in engine_rows]
        rates = [row["tokens_per_second"] for row in engine_rows]
        bars = axes.barh(places, rates, height, label=engine)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    figure.suptitle(title)
    axes.set_xlabel("Output tokens a second")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(engines), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", help="By default, the model and the device.")
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_bytes())
    rows = [row for row in report["rows"] if "error" not in row]
    title = arguments.title or f"{report['subject']['model']} on {report['machine']['device']}"
    with plt.rc_context(STYLE):
        draw(rows, title).savefig(arguments.picture)


if __name__ == "__main__":
    main()
