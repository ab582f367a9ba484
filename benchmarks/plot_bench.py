"""Draws the throughput in a report of `cbjax bench --json`. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", help="By default, the model and the device.")
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_bytes())
    rows = [row for row in report["rows"] if "error" not in row]
    workloads, engines = list(report["workloads"]), list(dict.fromkeys(x["engine"] for x in rows))

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 1.2 + 0.18 * len(rows)), layout="constrained")
    height = 0.8 / len(engines)
    for i, engine in enumerate(engines):
        own = [row for row in rows if row["engine"] == engine]
        places = [workloads.index(row["workload"]) - 0.4 + (i + 0.5) * height for row in own]
        bars = axes.barh(places, [row["tokens_per_second"] for row in own], height, label=engine)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    title = arguments.title or f"{report['subject']['model']} on {report['machine']['device']}"
    axes.set(title=title, xlabel="Output tokens a second")
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(engines), frameon=False)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
