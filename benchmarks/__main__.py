"""The server and the Python client beside TensorFlow, in alternating runs."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks import measure
from benchmarks.datasets import options_of, write_missing
from benchmarks.network import private_network
from benchmarks.server import ServerProcess
from benchmarks.workloads import TOKENS

IN_PROCESS = ("tf.data", "RecordInput", "Pillow")
PARSERS = ("tf.data", "RecordInput", "tfrecord")
INT32_TOKENS = TOKENS["features"] | {"tokens": TOKENS["features"]["tokens"] | {"cast": "int32"}}
# name: (workload, changes to its options, its peers)
ROWS = {
    "tabular": ("tabular", {}, PARSERS),
    "tabular-gzip": ("tabular-gzip", {}, PARSERS),
    "sequences": ("sequences", {}, PARSERS),
    "tokens": ("tokens", {}, (*PARSERS, "tf.data-service")),
    "images": ("images", {}, (*PARSERS, "tf.data-service")),
    "tabular, batches of 32": ("tabular", {"batch_size": 32}, PARSERS),
    "tabular, global": ("tabular", {"shuffle": "global"}, ("tf.data", "RecordInput")),
    "tokens-int32": ("tokens", {"features": INT32_TOKENS}, ("tf.data", "RecordInput")),
    "photos": ("photos", {}, ("tf.data", "Pillow")),
    "photos-eval": ("photos-eval", {}, ("tf.data", "Pillow")),
}
COLUMNS = {
    "http": "HTTP",
    "ws": "WebSocket",
    "tf.data": "tf.data",
    "RecordInput": "RecordInput",
    "tf.data-service": "tf.data service",
    "tfrecord": "`tfrecord`",
    "Pillow": "Pillow loader",
}


def run_row(server, root, row, runs, seconds):
    workload, changes, peers = ROWS[row]
    options, results = options_of(root, workload, **changes), defaultdict(list)
    for file in Path(root).glob(options["file_pattern"]):
        file.read_bytes()  # or whoever runs first would pay for filling the page cache
    for _ in range(runs):
        for transport in ("http", "ws"):
            results[transport].append(measure.ours(server.url, options, seconds, transport))
        for peer in peers:
            if peer == "Pillow":
                results[peer].append(measure.pillow_loader(root, workload, seconds))
            elif peer != "tfrecord":
                results[peer].append(measure.tensorflow(root, workload, peer, seconds, **changes))
    if "tfrecord" in peers:
        results["tfrecord"].append(measure.tfrecord_package(root, workload, 1))
    size = measure.message_size(server.url, options)
    results["bare"].append(measure.bare_transport(size, 1) * options["batch_size"])
    return results


def thousands(rate):
    return f"{rate / 1000:,.{2 if rate < 10_000 else 1}f}"


def table_line(row, rates):
    ours, in_process = rates["http"], max(rates.get(peer, 0) for peer in IN_PROCESS)
    service = rates.get("tf.data-service")
    cells = [thousands(rates[name]) if name in rates else "" for name in COLUMNS]
    cells += [f"{ours / in_process:.2f}x", f"{ours / service:.2f}x" if service else ""]
    return "| " + " | ".join([row, *cells, f"{ours / rates['bare']:.0%}"]) + " |"


def draw(medians, path):
    from matplotlib.figure import Figure

    series = {
        "http": ("recordfeed, over HTTP", "#1f6feb"),
        "tf.data": ("tf.data, in process", "#e8830c"),
        "RecordInput": ("RecordInput, in process", "#f2c084"),
        "tf.data-service": ("tf.data service", "#8c8c8c"),
        "tfrecord": ("tfrecord package", "#cccccc"),
        "Pillow": ("Pillow in a DataLoader", "#8250df"),
    }
    lines = math.ceil(len(medians) / 3)
    figure = Figure(figsize=(10, 2.1 * lines), layout="constrained")
    for place, (row, rates) in enumerate(medians.items(), 1):
        axes = figure.add_subplot(lines, 3, place)
        shown = [name for name in series if name in rates]
        labels, colours = zip(*(series[name] for name in shown), strict=True)
        bars = axes.barh(labels, [rates[name] / 1000 for name in shown], color=colours)
        axes.bar_label(bars, [thousands(rates[name]) for name in shown], padding=2, fontsize=8)
        axes.set(title=row, xticks=[], xmargin=0.3, ylim=(len(series) - 1.5, -0.5))
        axes.tick_params(labelsize=8, length=0)
        axes.spines[:].set_visible(False)
    figure.suptitle("Thousands of parsed records a second, in the trainer's loop")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder for the datasets, about 4 GB")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--chart", type=Path, help="write a chart to this file")
    parser.add_argument("--json", type=Path, help="write every run's figure to this file")
    arguments = parser.parse_args()
    write_missing(arguments.data, [ROWS[row][0] for row in arguments.rows])
    ratios = ["Against in process", "Against the service", "Of a bare socket"]
    headings = ["Thousand records a second", *COLUMNS.values(), *ratios]
    print("| " + " | ".join(headings) + " |\n" + "| --- " * len(headings) + "|")
    every_run, medians = {}, {}
    for row in arguments.rows:
        with private_network(), ServerProcess(arguments.data) as server:
            every_run[row] = run_row(server, arguments.data, row, arguments.runs, arguments.seconds)
        medians[row] = {name: median(rates) for name, rates in every_run[row].items()}
        print(table_line(row, medians[row]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(every_run, indent=1))
    if arguments.chart:
        draw(medians, arguments.chart)


if __name__ == "__main__":
    main()
