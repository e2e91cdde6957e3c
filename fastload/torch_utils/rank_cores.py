"""The share of a node's CPU cores that belongs to one rank of a distributed job."""

import os
import re
from contextlib import suppress

from fastload.system.resources import count_usable_cores

__all__ = ["count_rank_cores"]

# torchrun, Open MPI and MPICH set these variables.
_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def count_rank_cores() -> int:
    """Return the job's cores on this node divided by its local ranks, and at most this process's cores.

    The launcher's cores are divided, not this process's: CPU binding may have divided those already.
    """
    own_cores, task_count = count_usable_cores(), _count_slurm_tasks()
    step_cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or own_cores) if task_count else None
    # When srun starts the ranks itself, a library such as submitit may set LOCAL_WORLD_SIZE too.
    variables = _LOCAL_SIZE_VARIABLES if task_count < 2 or "TORCHELASTIC_RUN_ID" in os.environ else ()
    variable = next(filter(os.environ.get, variables), None)
    task_cores = count_usable_cores(_find_launcher(variable)) if variable else own_cores
    if step_cores is not None:
        task_cores = min(task_cores, step_cores // task_count)
    return max(1, min(own_cores, task_cores // (int(os.environ[variable]) if variable else 1)))


def _find_launcher(variable: str) -> int:
    """Return the pid of the nearest ancestor without `variable` in its environment, or 0 for this process."""
    import psutil

    with suppress(psutil.Error):  # An ancestor belongs to another user, or has exited.
        for ancestor in psutil.Process().parents():
            if variable not in ancestor.environ():
                return ancestor.pid
    return 0


def _count_slurm_tasks() -> int:
    """Return the number of tasks that srun has started on this node, or 0 outside srun."""
    # "4(x2),3" means four tasks on each of two nodes, and three on the third.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    return task_counts[int(os.environ.get("SLURM_NODEID") or 0) % len(task_counts)] if task_counts else 0
