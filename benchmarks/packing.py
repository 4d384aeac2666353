"""Packing and mixing beside Grain's: `python -m benchmarks.packing DATA_DIR`. Needs grain.

`padding` and `shares` do not depend on timing, and repeat exactly. `speed` needs a quiet machine.
"""

import argparse
import itertools
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import recordfeed
from benchmarks.datasets import options_of, write_missing
from benchmarks.measure import rate
from benchmarks.server import ServerProcess
from benchmarks.workloads import entry, field, frame

ROW, WINDOW, BUDGET = 2048, 4096, 16_384
RECORDS, UNITS = 10 * WINDOW, 100_000
TOKENS = {"tokens": {"dtype": "int64", "kind": "ragged", "cast": "int32"}}
PACKINGS = [(400, 1.0, ROW), (400, 1.0, 8192), (700, 0.4, ROW)]  # median, sigma, row


def lognormal(median, sigma, count=RECORDS):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return np.maximum(lengths.round(), 1).astype(np.int64)


def write_lengths(path, lengths):
    """Records with so many tokens each, all of them 1."""
    features = (entry("tokens", field(3, field(1, b"\1" * length))) for length in lengths.tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(frame(field(1, each)) for each in features))


def random_weights(count):
    """Spread over about two orders of magnitude, as corpora are."""
    return np.random.default_rng(0).lognormal(0, 1, count).round(3)


def best_fit_rows(client, pattern, length):
    """The rows and the tokens of one epoch, with long records split."""
    pack = {"length": length, "method": "best_fit", "too_long": "split"}
    rows = tokens = 0
    for batch in client.stream(pattern, features=TOKENS, pack=pack, num_epochs=1, shuffle=False):
        rows, tokens = rows + batch.size, tokens + np.count_nonzero(batch["segment_ids"])
    return rows, tokens


def padded_share(client, pattern, **options):
    """Of one epoch's padded batches."""
    features = {"tokens": TOKENS["tokens"] | {"kind": "padded"}}
    room = tokens = 0
    for batch in client.stream(pattern, features=features, num_epochs=1, shuffle=False, **options):
        room, tokens = room + batch["tokens"].values.size, tokens + batch["tokens"].lengths.sum()
    return 1 - tokens / room


def dealt_sources(client, pattern, weights, units):
    sources = {
        f"{number:03d}": {"file_pattern": pattern, "weight": weight}
        for number, weight in enumerate(weights.tolist())
    }
    options = {"features": TOKENS, "extras": ["source"], "shuffle": "global", "batch_size": 1000}
    stream = client.stream(sources=sources, max_batches=units // 1000, **options)
    return np.concatenate([batch["_source"] for batch in stream])


def worst_share_error(dealt, weights):
    """The most that any source is from its share of any prefix, in units."""
    sizes = np.arange(1, len(dealt) + 1)
    return max(
        np.abs(np.cumsum(dealt == source) - sizes * share).max()
        for source, share in enumerate(weights / weights.sum())
    )


def grain_best_fit_rows(lengths, length, bins):
    """It refuses a long record, so it gets the pieces that `too_long: "split"` makes."""
    import grain

    ones = np.ones(length, np.int32)
    pieces = [{"x": ones[: total - at]} for total in lengths for at in range(0, total, length)]
    packed = grain.experimental.BestFitPackIterDataset(
        grain.MapDataset.source(pieces).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"x": length},
        num_packing_bins=bins,
    )
    return sum(1 for _ in packed)


def grain_dealt_sources(weights, units):
    import grain

    sources = [grain.MapDataset.source([number]).repeat() for number in range(len(weights))]
    mixed = grain.MapDataset.mix(sources, weights.tolist())
    return np.array([mixed[index] for index in range(units)])


def padding(client, root, _):
    print("| Padding | recordfeed | Grain | Grain's bins |\n| --- | --- | --- | --- |")
    for median, sigma, length in PACKINGS:
        pattern, lengths = f"lengths/{median}-{sigma}", lognormal(median, sigma)
        write_lengths(root / pattern, lengths)
        rows, tokens = best_fit_rows(client, pattern, length)
        assert tokens == lengths.sum()
        bins = round(rows * WINDOW / RECORDS)
        ours, grains = (
            1 - tokens / (count * length)
            for count in (rows, grain_best_fit_rows(lengths.tolist(), length, bins))
        )
        case = f"Median {median}, sigma {sigma:g}, best fit into {length:,}"
        print(f"| {case} | {ours:.2%} | {grains:.2%} | {bins:,} |", flush=True)
    budget = {"by": "tokens", "max_tokens": BUDGET, "too_long": "skip"}
    for case, options in {
        f"a budget of {BUDGET:,}": {"batch_by_length": budget},
        "plain batches of 32": {"batch_size": 32},
    }.items():
        share = padded_share(client, "lengths/400-1.0", **options)
        print(f"| Median 400, sigma 1, {case} | {share:.2%} | | |")


def shares(client, root, _):
    write_lengths(root / "lengths/short", np.ones(WINDOW, np.int64))
    print("| Worst distance from a share | recordfeed | Grain |\n| --- | --- | --- |")
    for weights in (np.array([5, 3, 2]), *map(random_weights, (3, 100, 500))):
        ours = worst_share_error(dealt_sources(client, "lengths/short", weights, UNITS), weights)
        grains = worst_share_error(grain_dealt_sources(weights, UNITS), weights)
        print(f"| {len(weights)} sources, {weights[:3]} | {ours:.2f} | {grains:.2f} |", flush=True)


def our_speed(client, options, seconds):
    """Padding is not counted."""

    def tokens_in(batch):
        if "pack" in options:
            return np.count_nonzero(batch["segment_ids"])
        return len(batch["tokens"].values)

    with client.stream(**options) as stream:
        batches = iter(stream)
        return rate(lambda: tokens_in(next(batches)), seconds)


def grain_speed(records, method, batch_size, seconds):
    """In one process, and from arrays in memory: it neither reads nor parses here."""
    import grain

    source = grain.MapDataset.source(records).repeat().to_iter_dataset(grain.ReadOptions(0, 0))
    if method == "concat":
        rows = grain.experimental.ConcatThenSplitIterDataset(source, length_struct={"x": ROW})
    else:
        bins = WINDOW * sum(len(each["x"]) for each in records) // (len(records) * ROW)
        rows = grain.experimental.BestFitPackIterDataset(
            source, length_struct={"x": ROW}, num_packing_bins=bins
        )
    batches = iter(rows.batch(batch_size))
    return rate(lambda: np.count_nonzero(next(batches)["x_segment_ids"]), seconds)


def speed(client, root, args):
    write_missing(root, ["tokens"])
    options = options_of(root, "tokens", features=TOKENS)
    with client.stream(**options) as stream:
        parsed = (batch["tokens"] for batch in itertools.islice(stream, 32))
        rows = (np.split(each.values.copy(), each.row_splits[0][1:-1]) for each in parsed)
        records = [{"x": row} for row in itertools.chain.from_iterable(rows)]
    contenders = {"recordfeed, ragged": partial(our_speed, client, options)}
    for method in ("concat", "best_fit"):
        packed = options | {"pack": {"length": ROW, "method": method}}
        contenders[f"recordfeed, {method}"] = partial(our_speed, client, packed)
        contenders[f"Grain, {method}"] = partial(
            grain_speed, records, method, options["batch_size"]
        )
    runs = [[each(args.seconds) / 1e6 for each in contenders.values()] for _ in range(args.runs)]
    print("| Million tokens a second | Median | Runs |\n| --- | --- | --- |")
    for name, rates in zip(contenders, zip(*runs, strict=True), strict=True):
        each = ", ".join(f"{one:.1f}" for one in rates)
        print(f"| {name} | {statistics.median(rates):.1f} | {each} |")


def main():
    parts = {part.__name__: part for part in (padding, shares, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA_DIR", help="missing data is written here")
    parser.add_argument("--only", choices=parts, action="append", help="run just this part")
    parser.add_argument("--seconds", type=float, default=2, help="of each timed run")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    args.root.mkdir(parents=True, exist_ok=True)
    with ServerProcess(args.root) as server:
        for name in args.only or parts:
            parts[name](recordfeed.Client(server.url), args.root, args)
            print(flush=True)


if __name__ == "__main__":
    main()
