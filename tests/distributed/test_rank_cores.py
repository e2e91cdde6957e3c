import os
import subprocess
import sys

import pytest

from fastload.torch_utils import rank_cores

LAUNCHER_PID = 12345


def make_slurm_variables(layout, node_index, node_core_count):
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_CPUS_ON_NODE")
    return dict(zip(names, (layout, node_index, node_core_count), strict=True))


@pytest.mark.parametrize(
    ("variables", "own_core_count", "launcher_core_count", "expected"),
    [
        pytest.param({}, 64, 64, 64, id="no launcher"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 64, 64, 8, id="torchrun"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 32, 64, 8, id="bound to a NUMA node"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 8, 64, 8, id="bound exclusively"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 4, 64, 4, id="bound to a core complex"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 2, 2, 1, id="more ranks than cores"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, 32, 64, 16, id="mpirun"),
        pytest.param(make_slurm_variables("8", 0, 48), 48, 48, 6, id="srun"),
        pytest.param(make_slurm_variables("8", 0, 48), 6, 48, 6, id="srun with binding"),
        pytest.param(make_slurm_variables("8(x2),3", 1, 48), 64, 64, 6, id="srun on a full node"),
        pytest.param(make_slurm_variables("8(x2),3", 2, 48), 64, 64, 16, id="srun on the last node"),
        pytest.param(make_slurm_variables("8", 0, 48) | {"LOCAL_WORLD_SIZE": 8}, 6, 6, 6, id="submitit"),
        pytest.param({"SLURM_NTASKS": 8, "SLURM_CPUS_ON_NODE": 48}, 48, 48, 48, id="sbatch without srun"),
        pytest.param(
            make_slurm_variables("1(x4)", 3, 32) | {"LOCAL_WORLD_SIZE": 8}, 64, 64, 4, id="srun torchrun"
        ),
    ],
)
def test_the_core_count_of_one_rank(variables, own_core_count, launcher_core_count, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
    monkeypatch.setattr(rank_cores, "_find_launcher", lambda _: LAUNCHER_PID)
    core_counts = {0: own_core_count, LAUNCHER_PID: launcher_core_count}
    monkeypatch.setattr(rank_cores, "count_usable_cores", lambda pid=0: core_counts[pid])
    assert rank_cores.count_rank_cores() == expected


def test_the_launcher_is_found_beyond_a_wrapper_script():
    code = (
        "from fastload.torch_utils.rank_cores import _find_launcher as find; print(find('LOCAL_WORLD_SIZE'))"
    )
    command = ["sh", "-c", '"$0" -c "$1"; exit', sys.executable, code]
    assert int(subprocess.check_output(command, env=os.environ | {"LOCAL_WORLD_SIZE": "2"})) == os.getpid()
