"""Time Strop beside its peers. With no task, both training and inference are measured."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import infer, machine, report, train
from benchmarks.files import ensure_exported
from benchmarks.processes import WorkerError
from benchmarks.results import Result
from benchmarks.samples import CORPUS, SAMPLES, Sample
from benchmarks.workloads import WORKLOADS, Workload


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return value


def parse_arguments() -> argparse.Namespace:
    names = list(dict.fromkeys(name for job in (*WORKLOADS, *SAMPLES) for name in (job.suite, job.name)))
    optional = ["strop", "strop-float32", "openvino"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("task", nargs="?", choices=["train", "infer", "export"], help="`export` only writes the model files")
    add("--only", nargs="+", choices=names, default=names, metavar="NAME", help="suites or models: %(choices)s")
    add("--skip", nargs="+", choices=optional, default=[], metavar="SIDE", help="leave out: %(choices)s")
    add("--compile", action="store_true", help="also train with torch.compile, which needs a C++ compiler")
    add("--threads", type=positive, default=2, help="threads for each side (default: %(default)s)")
    add("--rounds", type=positive, default=5, help="turns that each side takes (default: %(default)s)")
    add("--batch", type=positive, help="train at this batch size instead of each workload's own")
    add("--chart", type=Path, metavar="FILE", help="also draw the speed-ups, as .svg or .png")
    add("--json", action="store_true", help="print JSON instead of Markdown")
    return parser.parse_args()


def run(job: Workload | Sample, options: argparse.Namespace, batch: int | None = None) -> Result:
    print(f"{job.suite}: {job.name}", file=sys.stderr)
    result = Result(job.name, job.suite, job.batch)
    try:
        if isinstance(job, Workload):
            sides = [side for side in train.SIDES if side.name not in options.skip]
            sides += [train.COMPILED_PYTORCH] if options.compile else []
            result.batch = batch or options.batch or job.batch
            result.sides = train.measure(job, sides, result.batch, options.threads, options.rounds)
        else:
            result.tolerance = job.tolerance
            result.sides = infer.measure(job, options.skip, options.threads, options.rounds)
    except WorkerError as error:
        result.crash = str(error)
    report.add_ratios(result)
    return result


def print_json(results: dict[str, list[Result]], threads: int) -> None:
    document = {"machine": machine.describe(), "threads": threads}
    for task, own in results.items():
        means = {suite: report.geometric_means(members) for suite, members in report.by_suite(own).items()}
        document[task] = {"workloads": [asdict(result) for result in own], "geometric_means": means}
    print(json.dumps(document, indent=2))


def print_markdown(results: dict[str, list[Result]], threads: int) -> None:
    host = machine.describe()
    print(f"{host['cpu']}, {'with' if host['amx'] else 'no'} AMX. Cores: {host['cores']}. Threads: {threads}.")
    print("Speed-ups and shares are against the best peer. Cold means an empty cache of compiled kernels.")
    for task, own in results.items():
        for paragraph in report.markdown(task, own):
            print(f"\n{paragraph}")


def main() -> int:
    options = parse_arguments()
    workloads = [workload for workload in WORKLOADS if {workload.name, workload.suite} & set(options.only)]
    samples = [sample for sample in SAMPLES if {sample.name, sample.suite} & set(options.only)]
    if not CORPUS.is_dir():
        print(f"leaving out the sample files: {CORPUS} is missing", file=sys.stderr)
        samples = [sample for sample in samples if sample.workload]
    ensure_exported(dict.fromkeys([*workloads, *(sample.workload for sample in samples if sample.workload)]))
    if options.task == "export":
        print(*(workload.path(".onnx") for workload in workloads), sep="\n")
        return 0

    jobs = {"train": workloads, "infer": samples}
    results = {task: [run(job, options) for job in own] for task, own in jobs.items() if options.task in (task, None)}
    if "train" in results and "batch32" in options.only:  # Memory should not grow with the batch.
        (mobilenet,) = (workload for workload in WORKLOADS if workload.name == "mobilenetv2")
        results["train"].append(run(replace(mobilenet, suite="batch32"), options, batch=32))
    (print_json if options.json else print_markdown)(results, options.threads)
    if options.chart:
        from benchmarks.chart import draw  # It imports Matplotlib.

        draw(results, options.chart)

    failures = [
        f"failed: {task} {result.name}: {problem}"
        for task, own in results.items()
        for result in own
        for problem in result.problems()
    ]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
