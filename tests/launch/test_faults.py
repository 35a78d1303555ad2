"""Real Megatron ranks, and what can happen to them. The benchmark times the same faults."""

import shutil
import subprocess

import pytest

from benchmarks.faults import FAULTS
from launch.executors import LocalConfig, make_executor, run_to_end
from tests.support.launching import processes_naming, tiny_trial
from tests.support.tools import require

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "outcome", "ranks", "phase", "words"),
    [
        ("killed_rank", "host-oom", [1], "train", "SIGKILL"),
        ("hung_rank", "timeout", [1], "train", "time limit"),
        ("nan_loss", "diverged", [0, 1], "train", "nan"),
        ("taken_port", "infrastructure", [None], "start", "The port is taken"),
        ("full_disk", "checkpoint-failed", [None, 0, 1], "save", "space left on device"),
        ("idle_command", "crashed", [None], "start", "0 of the 3 optimizer steps"),
    ],
)
def test_a_fault_gets_its_outcome(tmp_path, fault, outcome, ranks, phase, words):
    if fault == "full_disk" and subprocess.run("unshare -rm true", shell=True).returncode:
        pytest.skip("needs a mount namespace, for a small file system of its own")
    result, _ = FAULTS[fault](tmp_path / "trial")
    assert (result.outcome, result.phase, result.checkpoint) == (outcome, phase, None)
    assert result.rank in ranks
    assert words.lower() in result.reason.lower()
    assert processes_naming(tmp_path) == []


def test_two_ranks_pass_under_mpirun(tmp_path):
    require(shutil.which("mpirun"), "Open MPI")
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    executor = make_executor(LocalConfig(launcher="mpirun", env=as_root))
    trial = tiny_trial(tmp_path / "a trial", settings={"tensor_model_parallel_size": 2})
    assert executor.describe(trial).startswith("mpirun -n 2 ")
    result = run_to_end(executor, trial)
    assert (result.outcome, result.optimizer_steps, len(result.ranks)) == ("passed", 3, 2)
    assert processes_naming(tmp_path) == []
