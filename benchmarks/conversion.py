"""Time converters side by side on the same corpus, without their start-up."""

from __future__ import annotations

from statistics import median

from benchmarks import command, trials, workloads
from benchmarks.command import BASELINE
from benchmarks.scratch import Scratch


def main() -> None:
    """Measure each workload and print its table."""
    parser = command.parser(__doc__)
    parser.add_argument("--converters", nargs="+", default=[BASELINE, "shardpipe"], metavar="NAME")
    parser.add_argument("--rounds", type=command.positive, default=5)
    parser.add_argument("--scale", type=float, default=4, help="the size of the corpus")
    options = parser.parse_args()
    for workload in options.workloads:
        stores = workloads.load(workload).stores
        if unknown := set(options.converters) - set(stores):
            parser.error(f"{workload} has no converter {sorted(unknown)}, only {sorted(stores)}")

    results = {}
    for workload in options.workloads:
        scratch = Scratch(options, workload, options.scale)
        corpora = {"corpus": scratch.data(), "smallest": Scratch(options, workload, 0).data()}
        runs: dict[str, list[trials.Result]] = {name: [] for name in options.converters}
        for name in command.interleaved(options.converters, options.rounds):
            runs[name].append(
                trials.run(
                    trials.conversion,
                    workload=workload,
                    store=name,
                    scratch=scratch.folder,
                    **corpora,
                )
            )
        title = f"{workload} at scale {options.scale:g}: medians of {options.rounds} round(s)"
        command.print_table(title, [_row(name, runs) for name in runs])
        results[workload] = runs
        command.save(options, results)


def _row(name: str, runs: dict[str, list[trials.Result]]) -> dict[str, str]:
    seconds = [run["seconds"] for run in runs[name]]
    row = {
        "Converter": name,
        "Seconds": f"{median(seconds):.2f}",
        "Range": f"{min(seconds):.2f} to {max(seconds):.2f}",
        "Output MB": f"{runs[name][0]['bytes'] / 1e6:,.0f}",
    }
    if BASELINE in runs:
        ratios = [own / run["seconds"] for own, run in zip(seconds, runs[BASELINE], strict=True)]
        row[f"Share of {BASELINE}'s time"] = f"{median(ratios):.2f}"
    return row


if __name__ == "__main__":
    main()
