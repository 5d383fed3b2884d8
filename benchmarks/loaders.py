"""Run loaders side by side on the same work, each in a fresh process at its best worker count."""

from __future__ import annotations

import argparse
import json
import math
import sys
from importlib.util import find_spec
from statistics import median
from typing import Any

from benchmarks import command, trials, workloads
from benchmarks.command import BASELINE
from benchmarks.scratch import Scratch
from benchmarks.workloads import CORES, Tally, Workload


def main() -> None:
    """Measure each workload and print its table."""
    parser = command.parser(__doc__)
    parser.add_argument("--contenders", nargs="+", metavar="NAME", help="default: all installed")
    parser.add_argument("--rounds", type=command.positive, default=5)
    parser.add_argument("--scale", type=float, default=1, help="the size of the corpus")
    parser.add_argument("--seconds", type=float, default=4, help="least time to measure in a run")
    parser.add_argument("--workers", type=int, help="use this count for all, in place of the best")
    parser.add_argument("--sweep", action="store_true", help="find the best worker counts again")
    options = parser.parse_args()
    known = {name for each in options.workloads for name in workloads.load(each).contenders}
    if unknown := set(options.contenders or ()) - known:
        parser.error(f"no contender {sorted(unknown)}: choose from {sorted(known)}")

    results = {}
    for name in options.workloads:
        work = workloads.load(name)
        if contenders := _chosen(work, options.contenders):
            results[name] = _measure(options, name, contenders)
            _check_same_work(work, results[name])
            _print(name, work, results[name])
            command.save(options, results)


def _chosen(work: Workload, wanted: list[str] | None) -> list[str]:
    chosen = []
    for name, contender in work.contenders.items():
        if wanted is None or name in wanted:
            if missing := [module for module in contender.needs if not find_spec(module)]:
                print(f"leaving out {name}: it needs {', '.join(missing)}", file=sys.stderr)
            else:
                chosen.append(name)
    return chosen


def _measure(options: argparse.Namespace, workload: str, names: list[str]) -> dict[str, Any]:
    contenders = workloads.load(workload).contenders
    scratch = Scratch(options, workload, options.scale)
    folders = {name: scratch.data(contenders[name].store) for name in names}

    def trial(name: str, workers: int, seconds: float, *, check: bool = False) -> trials.Result:
        result = trials.run(
            trials.throughput,
            workload=workload,
            contender=name,
            folder=folders[name],
            workers=workers,
            seconds=seconds,
            check=check,
        )
        rate = result["samples_per_second"]
        print(f"{workload}, {name}, {workers} workers: {rate:,.0f} samples/s", file=sys.stderr)
        return result

    def best_workers(name: str) -> int:
        counts = contenders[name].worker_counts
        if options.workers is not None or len(counts) == 1:
            return counts[0] if len(counts) == 1 else int(options.workers)
        file = scratch.folder / f"{name}-on-{CORES}-cores.json"
        if options.sweep or not file.exists():
            rates = {n: trial(name, n, options.seconds / 2)["samples_per_second"] for n in counts}
            file.write_text(json.dumps(rates))
        swept = json.loads(file.read_text())
        return int(max(swept, key=swept.get))

    results: dict[str, Any] = {name: {"workers": best_workers(name), "runs": []} for name in names}
    for name in command.interleaved(names, options.rounds):
        runs = results[name]["runs"]
        runs.append(trial(name, results[name]["workers"], options.seconds, check=not runs))
    return results


def _check_same_work(work: Workload, results: dict[str, Any]) -> None:
    first = next(iter(results))
    expected = Tally(*results[first]["runs"][0]["tally"])
    for name, result in results.items():
        found = Tally(*result["runs"][0]["tally"])
        counts = {found.samples}.union(*(run["epoch_samples"] for run in result["runs"]))
        if counts != {expected.samples}:
            sys.exit(
                f"{name} gave epochs of {sorted(counts)} samples, {first} of {expected.samples}"
            )
        pairs = zip(found, expected, strict=True)
        if not all(math.isclose(a, b, rel_tol=work.tolerance) for a, b in pairs):
            sys.exit(f"{name} did other work than {first}: {found} against {expected}")


def _print(workload: str, work: Workload, results: dict[str, Any]) -> None:
    def figures(name: str, key: str = "samples_per_second") -> list[float]:
        return [run[key] for run in results[name]["runs"]]

    rows = []
    for name, result in results.items():
        tally = Tally(*result["runs"][0]["tally"])
        row = {
            "Contender": name,
            "Workers": str(result["workers"]),
            f"{work.unit}/s": f"{median(figures(name)) * tally.units / tally.samples:,.0f}",
        }
        if BASELINE in results:
            ratios = [a / b for a, b in zip(figures(name), figures(BASELINE), strict=True)]
            row[f"Ratio to {BASELINE}"] = f"{median(ratios):.2f}"
            row["Range"] = f"{min(ratios):.2f} to {max(ratios):.2f}"
        row["CPU ms/sample"] = f"{median(figures(name, 'cpu_seconds_per_sample')) * 1000:.3g}"
        row["First batch, s"] = f"{median(figures(name, 'first_batch_seconds')):.2f}"
        row["Peak MB"] = f"{result['runs'][0]['peak'] / 1e6:,.0f}"
        if name == "limit":  # It hands over no batch, and holds the corpus in memory.
            row["First batch, s"] = row["Peak MB"] = ""
        rows.append(row)
    command.print_table(
        f"{workload}: {tally.samples:,} samples, {CORES} cores, medians of {len(figures(name))}"
        " round(s), ratios taken within each. Memory leaves out mapped files.",
        rows,
    )


if __name__ == "__main__":
    main()
