"""Finds which slice of each step belongs to this process."""

import gc
import os
from functools import cache

import torch.distributed as dist

from recordfeed._ranks import Place
from recordfeed.torch import _accelerate, _lightning

# These variables say that there are several processes, but not that they train together.
_PROCESS_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# The ranks along a mesh dimension with one of these names all work on the same batch.
_MODEL_DIMENSIONS = ("tp", "tensor_parallel", "cp", "context_parallel", "pp", "pipeline_parallel")


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_place() -> Place:
    """Ask the framework first, since only it knows which ranks hold parts of one model."""
    return (
        _lightning.data_parallel_place()
        or _accelerate.data_parallel_place()
        or (_place_in_group() if has_process_group() else _place_by_variables())
    )


def _place_in_group() -> Place:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size > 1 and (dimension := _model_dimension(dist.get_pg_count())):
        doubt = (
            f"a device mesh has the dimension {dimension!r}, whose ranks need the same batches: "
            "give the data-parallel rank and world_size, as in rank=mesh['dp'].get_local_rank(), "
            "world_size=mesh['dp'].size()"
        )
        return Place(rank, world_size, doubt)
    return Place(rank, world_size)


@cache
def _model_dimension(group_count: int) -> str | None:
    """Return the name of a dimension along which some device mesh splits the model.

    torch keeps no list of meshes, so this searches all objects. A new mesh makes new process
    groups, which is why the answer is cached by their count.
    """
    from torch.distributed.device_mesh import DeviceMesh

    for mesh in gc.get_objects():
        if type(mesh) is DeviceMesh:
            for axis, name in enumerate(mesh.mesh_dim_names or ()):
                if name in _MODEL_DIMENSIONS and mesh.size(axis) > 1:
                    return name
    return None


def _place_by_variables() -> Place:
    variables = {name: int(text) for name, text in os.environ.items() if text.isdecimal()}
    if "RANK" in variables and "WORLD_SIZE" in variables:
        return Place(variables["RANK"], variables["WORLD_SIZE"])
    # sbatch sets SLURM_NTASKS for its script as well, which is a single process.
    is_batch_script = "SLURM_JOB_ID" in variables and "SLURM_STEP_ID" not in variables
    names = _PROCESS_COUNTS if is_batch_script else (*_PROCESS_COUNTS, "SLURM_NTASKS")
    count = next((variables[name] for name in names if name in variables), 1)
    if count == 1:
        return Place(0, 1)
    doubt = (
        f"this is one of {count} processes, and nothing says which: iterate after "
        "torch.distributed.init_process_group, or give rank and world_size"
    )
    return Place(None, count, doubt)
