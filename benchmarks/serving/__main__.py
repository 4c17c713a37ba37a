"""`compare` times the server beside KServe and MLServer. `soak` replaces a model every second under load."""

import argparse
import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before ONNX Runtime loads

from benchmarks import machine
from benchmarks.files import ensure_exported
from benchmarks.serving.compare import CLIENTS, compare
from benchmarks.serving.servers import PEERS
from benchmarks.serving.soak import soak
from benchmarks.workloads import WORKLOADS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("task", choices=["compare", "soak"])
    parser.add_argument("--rounds", type=int, default=5, help="turns of a second in `compare` (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=60, help="the length of `soak` (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    options, host = parser.parse_args(), machine.describe()
    workloads = [next(each for each in WORKLOADS if each.name == name) for name in ("mlp", "resnet8")]
    ensure_exported(workloads)
    models = [each.path(".onnx") for each in workloads]
    if options.task == "soak":
        report = soak(models[1], options.seconds, CLIENTS, host["cores"])
        print(json.dumps(report) if options.json else "\n".join(f"- {key}: {each}" for key, each in report.items()))
        return bool(report["failed"] or report["wrong"])
    names = ["strop", *PEERS]
    results = compare(names, models, sorted({1, host["cores"]}), options.rounds, 1)
    if options.json:
        print(json.dumps({"machine": host, **results}, indent=2))
        return 0
    print(f"{host['cpu']}, {host['cores']} cores, shared with the clients. Latency on mlp, throughput on resnet8.\n")
    print(f"| | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for measure, best in results.items():
        cells = ["{figure:,} ({way}, threads: {threads})".format(**best[n]) if n in best else "none" for n in names]
        print(f"| {measure} | {' | '.join(cells)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
