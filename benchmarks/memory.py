"""Measure a loader's memory against the size of the dataset, and over abandoned epochs."""

from __future__ import annotations

import argparse
from typing import Any

from benchmarks import command, trials, workloads
from benchmarks.scratch import Scratch

STEPS_BEFORE_LEAVING = 2


def main() -> None:
    """Measure each workload and print its tables."""
    parser = command.parser(__doc__)
    parser.add_argument("--contender", default="shardpipe")
    parser.add_argument("--scales", nargs="+", type=float, default=[0.5, 1, 4])
    parser.add_argument("--epochs", type=command.positive, default=50, help="how many to abandon")
    parser.add_argument("--workers", type=int, default=workloads.CORES)
    options = parser.parse_args()
    for workload in options.workloads:
        known = sorted(set(workloads.load(workload).contenders) - {"limit"})
        if options.contender not in known:
            parser.error(f"{workload} has no loader {options.contender!r}: choose from {known}")

    results = {}
    for workload in options.workloads:
        results[workload] = _measure(options, workload)
        _print(f"{workload}, {options.contender}", **results[workload])
        command.save(options, results)


def _measure(options: argparse.Namespace, workload: str) -> dict[str, Any]:
    store = workloads.load(workload).contenders[options.contender].store
    folders = [Scratch(options, workload, scale).data(store) for scale in options.scales]
    common = {"workload": workload, "contender": options.contender, "workers": options.workers}
    return {
        "sizes": [
            trials.run(trials.memory, folder=folder, epochs=1, steps=None, **common)
            for folder in folders
        ],
        "abandoned": trials.run(
            trials.memory,
            folder=folders[0],
            epochs=options.epochs,
            steps=STEPS_BEFORE_LEAVING,
            **common,
        ),
    }


def _print(title: str, sizes: list[trials.Result], abandoned: trials.Result) -> None:
    command.print_table(
        f"{title}: one epoch, all processes, mapped files aside",
        [
            {"Samples": f"{r['samples'][0]:,}", "Peak MB": f"{r['peak'][0] / 1e6:,.0f}"}
            for r in sizes
        ],
    )
    last = len(abandoned["peak"])
    command.print_table(
        f"{title}: epochs left after {STEPS_BEFORE_LEAVING} batches",
        [
            {
                "Epoch": str(epoch),
                "Peak MB": f"{abandoned['peak'][epoch - 1] / 1e6:,.0f}",
                "Open files": str(abandoned["descriptors"][epoch - 1]),
            }
            for epoch in sorted({1, *range(10, last, 10), last})
        ],
    )


if __name__ == "__main__":
    main()
