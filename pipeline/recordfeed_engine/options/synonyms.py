"""What other loaders call our options, for the hint that follows an unknown one."""

import difflib
from collections.abc import Collection

_SYNONYMS = {
    "file_pattern": "pattern path paths file files filename filenames glob data_files data_path",
    "file_random_seed": "seed random_seed shuffle_seed random_state",
    "file_buffer_size": "buffer buffer_size shuffle_buffer shuffle_buffer_size shuffle_queue_size",
    "file_parallelism": "cycle_length num_parallel_reads reader_num_threads num_readers",
    "max_batches": "limit take head steps max_steps num_steps num_batches",
    "num_epochs": "epochs repeat",
    "start_epoch": "epoch initial_epoch",
    "features": "columns cols fields keys select schema description feature_description",
    "sequence_features": "feature_lists sequence_description",
    "where": "filter filters predicate query condition",
    "split": "slice subset",
    "sources": "mix mixture datasets weights",
    "drop_remainder": "drop_last drop_final_batch",
    "compression_type": "compression codec",
    "world_size": "num_replicas num_processes process_count",
    "rank": "process_index local_rank",
    "step_offset": "skip offset",
    "cursor": "resume state checkpoint",
    "on_error": "ignore_errors skip_errors errors",
    "limit": "max_records take head count n",
    "dtype": "type",
    "default": "default_value fill fill_value pad_value padding_value",
    "key": "value_key",
}
_NORMALISE = "values are delivered unscaled, so normalise them in the trainer, on its device"
_WINDOWS = "for windows of steps see clips; pack, batch_by_length and clips each have a window"
_ADVICE = {
    **dict.fromkeys(["mean", "std", "normalize", "normalise", "rescale"], _NORMALISE),
    **dict.fromkeys(["window", "windows", "window_size", "horizon", "frame_stack"], _WINDOWS),
}
_LEAST_LIKENESS = 0.7  # of two spellings, by difflib's ratio


def hint_for_unknown(name: str, known: Collection[str]) -> str:
    """Say what was likely meant by an unknown option or, failing that, which ones there are."""
    spelled = name[:100].lower().replace("-", "_")
    for option, synonyms in _SYNONYMS.items():
        if option in known and spelled not in known and spelled in synonyms.split():
            return f"the nearest is {option!r}"
    if spelled in _ADVICE and spelled not in known:
        return _ADVICE[spelled]
    if nearest := difflib.get_close_matches(spelled, known, 1, _LEAST_LIKENESS):
        return f"the nearest is {nearest[0]!r}"
    return f"the options here are {', '.join(sorted(known))}"
