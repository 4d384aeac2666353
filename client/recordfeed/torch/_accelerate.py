"""What a dataset and a loader exchange with accelerate, through its public state objects.

Nothing here imports accelerate unless the program has done so already.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recordfeed._errors import Error
from recordfeed._ranks import Place


def state() -> Any:
    """Return accelerate's `AcceleratorState`, or None if no `Accelerator` has been made."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def data_parallel_place() -> Place | None:
    """Return this replica's place, if accelerate spreads each replica over several processes."""
    if (current := state()) is None:
        return None
    if current.distributed_type == "MEGATRON_LM":
        doubt = "under Megatron-LM, give the data-parallel rank and world_size"
        return Place(current.process_index, current.num_processes, doubt)
    if (config := getattr(current, "parallelism_config", None)) is None:
        return None
    # These two are the mesh's innermost dimensions, so a replica's processes are consecutive.
    replica_size = config.tp_size * config.cp_size
    return Place(current.process_index // replica_size, current.num_processes // replica_size)


def refuse_if_wrapping(dataset: object) -> None:
    """Refuse a plain DataLoader over this dataset that went through `accelerator.prepare`.

    Such a loader splits the rank's batches again, and resets the epoch as it starts.
    """
    if state() is None:
        return
    from accelerate.data_loader import DataLoaderAdapter
    from accelerate.state import GradientState

    wrapper = GradientState().active_dataloader
    if not isinstance(wrapper, DataLoaderAdapter):
        return
    while wrapper is not None and wrapper is not dataset:
        wrapper = getattr(wrapper, "dataset", None)
    if wrapper is dataset:
        raise Error(
            "accelerate would split or batch again what are already this rank's batches: give "
            "`prepare` a recordfeed.torch.Loader(dataset) in place of the DataLoader or, with "
            "transformers, use recordfeed.huggingface.Trainer",
            "invalid_argument",
        )


@contextmanager
def as_active_loader(loader: object) -> Iterator[None]:
    """Make gradient accumulation and `gather_for_metrics` follow this loader meanwhile."""
    from accelerate.state import GradientState

    gradients = GradientState()
    gradients.dataloader_references = [*gradients.dataloader_references, loader]
    try:
        yield
    finally:
        others = [each for each in gradients.dataloader_references if each is not loader]
        gradients.dataloader_references = others
