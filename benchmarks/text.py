"""Packed pairs beside Grain's, and raw text beside the tokenizer alone.

    python -m benchmarks.text pairs WMT_FILE          # needs grain; it does not depend on timing
    python -m benchmarks.text speed TOKENIZER_JSON    # needs a quiet machine

WMT_FILE holds `inputs` and `targets`, as lingvo/tasks/mt/testdata in tensorflow/lingvo does.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import recordfeed
from benchmarks.packing import ROW, WINDOW, lognormal
from benchmarks.server import ServerProcess

RAGGED = {"dtype": "int64", "kind": "ragged"}
PAIR = {"inputs": RAGGED, "targets": RAGGED}
PAIR_LENGTHS = [(128, 128), (256, 256), (512, 512), (512, 128)]
TEXT = {"dtype": "string", "kind": "ragged", "decode": {"tokenizer": "tokenizer.json"}}


def pairs(args):
    import grain

    packers = grain.experimental.BestFitPackIterDataset, grain.experimental.FirstFitPackIterDataset
    options = {"features": PAIR, "num_epochs": 1, "shuffle": False, "allow": ["missing_shards"]}
    with ServerProcess(args.file.parent) as server:
        client = recordfeed.Client(server.url)
        [whole] = client.stream(args.file.name, batch_size=1 << 20, **options)
        lengths = np.stack([np.diff(whole[name].row_splits[0]) for name in PAIR], axis=1)
        print("| Padding | recordfeed | Grain, best fit | Grain, first fit | Grain's bins |")
        print("| --- | --- | --- | --- | --- |")
        for row_lengths in PAIR_LENGTHS:
            by_name, kept = dict(zip(PAIR, row_lengths, strict=True)), lengths.clip(0, row_lengths)
            pack = {"length": by_name, "method": "best_fit", "too_long": "truncate"}
            batches = list(client.stream(args.file.name, pack=pack, **options))
            filled = [np.count_nonzero(b[f"{name}_segment_ids"]) for b in batches for name in PAIR]
            assert sum(filled) == kept.sum()
            rows = [sum(batch.size for batch in batches)]

            # Grain gets as many open rows as one of our windows has on average.
            bins = round(rows[0] * WINDOW / len(kept))
            records = [dict(zip(PAIR, map(np.ones, pair), strict=True)) for pair in kept]
            source = grain.MapDataset.source(records).to_iter_dataset(grain.ReadOptions(0, 0))
            for packer in packers:
                packed = packer(source, length_struct=by_name, num_packing_bins=bins)
                rows.append(sum(1 for _ in packed))
            waste = " | ".join(f"{1 - kept.sum() / (n * sum(row_lengths)):.2%}" for n in rows)
            print(f"| {row_lengths[0]} and {row_lengths[1]} | {waste} | {bins:,} |", flush=True)


def documents(count, seed):
    """English of lognormal lengths, in words drawn from Python's help. No two are alike."""
    words, random = np.array(" ".join(topics.values()).split(), object), np.random.default_rng(seed)
    return [" ".join(random.choice(words, length)) for length in lognormal(250, 0.8, count)]


def tokenizer_alone(path):
    """Returns a function that tokenizes texts on all cores, and counts the tokens."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def count_tokens(texts):
        batches = (texts[first : first + 256] for first in range(0, len(texts), 256))
        return sum(len(encoding) for batch in batches for encoding in tokenizer.encode_batch(batch))

    return count_tokens


def packed_tokens(client, pattern):
    stream = client.stream(pattern, features={"text": TEXT}, pack=ROW, num_epochs=1)
    return sum(np.count_nonzero(batch["segment_ids"]) for batch in stream)


def timed(count_tokens, *arguments):
    start = time.perf_counter()
    tokens = count_tokens(*arguments)
    return tokens, tokens / (time.perf_counter() - start) / 1e6


def speed(args):
    """Each run is one whole epoch, its start included, over text that the server has not seen."""
    alone, rates = tokenizer_alone(args.file), []
    with tempfile.TemporaryDirectory() as root, ServerProcess(root) as server:
        shutil.copy(args.file, Path(root, "tokenizer.json"))
        for run in range(args.runs + 1):  # the first only warms up
            texts = documents(args.documents if run else 200, seed=run)
            with recordfeed.Writer(Path(root, f"run{run}"), shard_bytes="1MiB") as writer:
                writer.write_batch({"text": texts})
            expected, library = timed(alone, texts)
            tokens, ours = timed(packed_tokens, recordfeed.Client(server.url), f"run{run}-*")
            assert tokens == expected
            rates.append((library, ours))
    library, ours = map(statistics.median, zip(*rates[1:], strict=True))
    print(f"Million tokens a second: encode_batch alone {library:.2f}, packed rows {ours:.2f}")
    print(f"That is {ours / library:.0%}; the runs gave", *(f"{b / a:.0%}" for a, b in rates[1:]))


def main():
    parts = {part.__name__: part for part in (pairs, speed)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", type=Path)
    parser.add_argument("--documents", type=int, default=12_000, help="in each timed run")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
