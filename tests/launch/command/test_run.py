"""A user's command as a real process, and what its two runs come to."""

import shutil
import sys

import pytest

from launch.command.run import TRACKER
from launch.executors import LocalConfig, make_executor, run_to_end
from tests.support.launching import command_trial, pretrain, processes_naming
from tests.support.sweeping import sweep, write_sweep
from tests.support.tools import require

ON_RANKS = pretrain().replace("--place {node_rank} {nodes}", "")


def run(tmp_path, command, env=(), **fields):
    trial = command_trial(tmp_path / "a trial", command, **fields)
    result = run_to_end(make_executor(LocalConfig(env=dict(env))), trial)
    assert processes_naming(trial.path) == []
    return result


def test_a_pass_keeps_the_checkpoint_that_was_resumed_from(tmp_path):
    result = run(tmp_path, pretrain("--do skip-one"), settings={"fp16": True})
    assert (result.outcome, result.optimizer_steps, result.ranks[0].skipped_steps) == (
        "passed",
        7,
        1,
    )
    assert result.metrics == {"eval_loss": 9.5}
    kept = tmp_path / "a trial" / result.checkpoint
    assert sorted(path.name for path in kept.iterdir()) == ["iter_0000008", TRACKER]
    assert (kept / TRACKER).read_text() == "8"


@pytest.mark.parametrize(
    ("command", "outcome", "phase", "words"),
    [
        ("true", "crashed", "start", "0 of the 3 optimizer steps"),
        ("no-such-program {args}", "crashed", "start", "no-such-program: command not found"),
        (pretrain("--train-iters 2"), "crashed", "train", "2 of the 3 optimizer steps"),
        (pretrain("--do skip"), "diverged", "train", "3 steps were skipped"),
        (pretrain("--do nan"), "diverged", "train", "not finite"),
        (pretrain("--do no-save"), "checkpoint-failed", "save", "left no checkpoint"),
        (pretrain("--do crash-saving"), "checkpoint-failed", "save", "unexpected pos"),
        (pretrain("--do tear"), "checkpoint-failed", "load", "JSONDecodeError"),
        (pretrain("--do start-afresh"), "checkpoint-failed", "load", "started at iteration 1"),
        (pretrain("--train-iters 3"), "checkpoint-failed", "resume", "applied no step"),
        (pretrain("--do oom || true"), "device-oom", "train", "Tried to allocate"),
        (pretrain("--do oom | cat"), "device-oom", "train", "Tried to allocate"),
        (pretrain("--peak 2000"), "device-oom", "train", "the budget is 1,024"),
        (pretrain("--do die"), "host-oom", "train", "SIGKILL"),
        (pretrain("--parameters 999"), "invalid", "build", "999 parameters"),
    ],
    ids=lambda value: value.split("{nodes} ")[-1],
)
def test_what_is_no_pass(tmp_path, command, outcome, phase, words):
    result = run(tmp_path, command)
    assert (result.outcome, result.phase, result.checkpoint) == (outcome, phase, None)
    assert words in result.reason


def test_a_command_that_resumes_an_old_run_is_refused(tmp_path):
    old = tmp_path / "old"
    (old / "iter_0000003").mkdir(parents=True)
    (old / "iter_0000003/0.json").write_text("[]")
    (old / TRACKER).write_text("3")
    result = run(tmp_path, pretrain('--load "$OLD"'), {"OLD": str(old)})
    assert (result.outcome, result.optimizer_steps) == ("invalid", 0)
    assert (old / "iter_0000003/0.json").exists()


@pytest.mark.slow
def test_a_command_that_hangs_after_running_out_is_ended(tmp_path):
    assert run(tmp_path, pretrain("--do oom-and-hang")).outcome == "device-oom"
    assert not command_trial(tmp_path / "a trial", "").endings()[0].outcome  # not by its time limit


@pytest.mark.slow
def test_a_flood_of_invalid_bytes_is_followed_in_bounded_memory(tmp_path):
    noise = r"head -c 256M /dev/zero | tr '\0' '\377'; echo"
    limited = "grep VmHWM /proc/$PPID/status > {trial_dir}/supervisor-memory"
    try:
        result = run(tmp_path, f"{noise}; {limited}; {pretrain('--do oom')}")
    finally:
        (tmp_path / "a trial/output.log").unlink()
    assert result.outcome == "device-oom"
    assert int((tmp_path / "a trial/supervisor-memory").read_text().split()[1]) < 150 * 1024  # KiB


def test_an_mpirun_line(tmp_path):
    require(shutil.which("mpirun"), "Open MPI")
    line = f"mpirun --allow-run-as-root --oversubscribe -n {{gpus}} {ON_RANKS}"
    result = run(tmp_path, line, gpus=2)
    assert (result.outcome, [rank.rank for rank in result.ranks]) == ("passed", [0, 1])


@pytest.mark.slow
def test_a_torchrun_line_whose_rank_dies(tmp_path):
    line = f"{sys.executable} -m torch.distributed.run --nproc-per-node {{gpus}} --no-python"
    result = run(tmp_path, f"{line} {ON_RANKS} --do die", gpus=2)
    assert (result.outcome, result.rank) == ("host-oom", 1)


def test_a_misspelt_placeholder_is_refused_with_its_line(tmp_path):
    path = write_sweep(tmp_path / "own.yaml", workload="command", command="train {arg}")
    line = path.read_text().splitlines().index("command: train {arg}") + 1
    ran = sweep(["run", path, "--dry-run"])
    assert ran.status == 2
    assert f"line {line}" in ran.err
    assert "no placeholder {arg}" in ran.err
