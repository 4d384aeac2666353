"""Which slice of each step is this process's."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed

from recordfeed._core.wire_json import plain_option
from recordfeed._errors import Error

# These say that there are several processes, but not that they train together.
_LAUNCHED = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Place(NamedTuple):
    rank: int | None  # None if it cannot be told
    world_size: int


def place_in_group() -> Place | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return None


def _place_by_variables() -> Place:
    variables = {name: text for name, text in os.environ.items() if text.isdecimal()}
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return Place(int(variables["RANK"]), int(variables["WORLD_SIZE"]))
    # sbatch sets SLURM_NTASKS for its script as well, which is a single process.
    is_batch_script = "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" not in variables
    names = _LAUNCHED if is_batch_script else (*_LAUNCHED, "SLURM_NTASKS")
    size = next((int(variables[name]) for name in names if name in variables), 1)
    return Place(int(variables["RANK"]) if "RANK" in variables else None, size)


def rank_options(
    options: Mapping[str, Any], inherited: Place | None, needs_rank: bool = True
) -> dict[str, Any]:
    """`inherited` is the trainer's place, for a spawned worker, which has no process group."""
    rank, world_size = place_in_group() or inherited or _place_by_variables()
    if (count := plain_option(options, "world_size", world_size)) == 1:
        rank = 0  # every rank wants all the data
    elif world_size == 1:
        rank = rank or None
    if rank is None and needs_rank and "rank" not in options:
        raise Error(
            f"this is one of {count} processes, and nothing says which: iterate after "
            "torch.distributed.init_process_group, or give rank and world_size, or give "
            "world_size=1 for all the data",
            "invalid_argument",
            {"option": "rank"},
        )
    return {"rank": rank or 0, "world_size": world_size, **options}
