"""Draws the chart of docs/performance.md from the files that the benchmarks' --out writes."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from foredraft.workbench.bench import Figures, Run, Trial, summarize

OURS, PEER = "#2a6fb0", "#a0a0a0"


def summary(path: Path) -> list[tuple[str, dict[str, Figures]]]:
    lines = map(json.loads, path.read_text().splitlines())
    return summarize(
        [Trial(t["category"], {name: Run(**run) for name, run in t["runs"].items()}) for t in lines]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--tasks", type=Path, required=True, help="from methods.py auto")
    parser.add_argument("--peer", nargs=2, action="append", required=True, metavar=("NAME", "FILE"))
    args = parser.parse_args()

    by_task = {
        task.replace("_", " "): figures["auto"].speedup or 0
        for task, figures in summary(args.tasks)
    }
    by_peer = {}
    for name, file in args.peer:
        speeds = {who: f.tokens_per_second for who, f in summary(Path(file))[-1][1].items()}
        best = max(speed for who, speed in speeds.items() if not who.startswith("foredraft"))
        by_peer[name] = speeds["foredraft auto"] / best

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    titles = ("Against our plain decoding", "Against each peer's best mode")
    for axes, title, ratios in zip(figure.subplots(1, 2), titles, (by_task, by_peer), strict=True):
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=OURS), fmt=" %.2f×")
        axes.axvline(1, color=PEER, linestyle="--")
        axes.set(title=title, xlabel="decoding speed, as a multiple")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
