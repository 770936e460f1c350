"""Draw tokens/s for each workload from JSON lines such as `step.py` prints.

python recipes/benchmarks/chart_steps.py results.jsonl docs/speed.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main(results: str, chart: str) -> None:
    rates: dict[str, dict[str, int]] = {}
    for line in map(json.loads, Path(results).read_text("utf-8").splitlines()):
        rates.setdefault(line["peer"], {})[line["workload"]] = line.get("tokens_per_s", 0)
    workloads = list(dict.fromkeys(workload for peer in rates.values() for workload in peer))

    pyplot.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})
    figure, axes = pyplot.subplots(figsize=(7.5, 3.2), layout="constrained")
    width = 0.8 / len(rates)
    for number, (peer, by_workload) in enumerate(rates.items()):
        places = [workloads.index(workload) + (number + 0.5) * width - 0.4 for workload in by_workload]
        axes.bar(places, list(by_workload.values()), width, label=peer)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("tokens/s")
    axes.legend(frameon=False)
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
