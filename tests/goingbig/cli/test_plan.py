"""The contract of `plan`: answers, JSON, exit status and bad input."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support.planning import MAIN_JOB, plan

BY_HAND = (
    "--num-layers 32 --hidden-size 2048 --num-attention-heads 32 --seq-length 512 "
    "--vocab-size 32000 --micro-batch-size 1 --fp16"
)


def process(args, then="", **how):
    code = f"import atexit, sys; atexit.register(lambda: {then or None})\n"
    code += "from goingbig.cli.plan import main; main()"
    command = [sys.executable, "-c", code, *shlex.split(args)]
    return subprocess.run(command, text=True, stderr=subprocess.PIPE, **how)


def test_a_plain_plan_loads_nothing_heavy():
    then = "print(*sys.modules, file=sys.stderr)"
    done = process("--gpus 2 --mem 40G", then, stdout=subprocess.PIPE)
    loaded = {name.partition(".")[0] for name in done.stderr.split()}
    assert done.returncode == 0
    assert "numpy" in loaded
    assert not loaded & {"torch", "megatron", "pandas", "optuna", "matplotlib", "pydantic", "typer"}


def test_a_closed_pipe_is_no_error_to_report():
    reading, writing = os.pipe()
    os.close(reading)
    done = process("devices", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


def test_the_main_job_gets_near_its_ceiling():
    ran = plan(f"--gpus 2 --mem 40G --json -- {MAIN_JOB}")
    sizes = [found["parameters"] for found in ran.json["candidates"]]
    assert ran.status == 0
    assert 3.6e9 <= sizes[0] < 2 * 39.5 * 2**30 / 20
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    "budget",
    [
        "--gpus 2 --mem 40G",
        "--neuron-cores 8",
        "--gpus 16 --gpu V100-32GB --stack megatron-lm-2021",
        "--instance ml.p4d.24xlarge --nodes 2 --stack megatron-lm-2023 --family bert",
    ],
)
def test_check_gives_each_candidate_again(budget):
    candidates = plan(f"{budget} --json").json["candidates"]
    assert len(candidates) > 2
    for found in candidates:
        again = plan(["check", *budget.split(), "--json", "--", *found["args"]])
        assert (again.status, found["verdict"], found["evidence"]) == (0, "fits", "estimated")
        assert {key: again.json[key] for key in found} == found


def test_check_prints_the_keys_of_the_contract():
    found = plan(f"check --gpus 2 --mem 40G --json -- {BY_HAND} --pipeline-model-parallel-size 2")
    found = found.json
    assert (found["parameters"], found["gpus"]) == (1_678_053_376, 2)
    assert found["step_ms"] > 0
    assert len(found["stages"]) == 2
    for stage in found["stages"]:
        assert 0 < stage["resident_mib"] <= stage["peak_allocated_mib"] < stage["device_mib"]
        assert stage["peak_allocated_mib"] <= stage["peak_reserved_mib"]
        assert stage["parameters"] > found["parameters"] / 2  # the tied embedding is on both


def test_only_fits_exits_with_0():
    need = plan(f"check --gpu A100-80GB --json -- {BY_HAND}").json["stages"][0]["device_mib"]
    for options, flags, verdict in [
        ("", "", "fits"),
        (f"--mem {need + 1:.0f}M", "", "tight"),
        (f"--mem {need * 0.9:.0f}M", "", "too-big"),
        ("--headroom 70%", "", "too-big"),
        ("", "--use-torch-fsdp2", "unknown"),
    ]:
        command = f"check --gpu A100-80GB {options} {{}} -- {BY_HAND} {flags}"
        as_json, as_text = plan(command.format("--json")), plan(command.format(""))
        assert as_json.json["verdict"] == verdict
        assert as_text.out.startswith(f"{verdict}: ")
        assert as_json.status == as_text.status == (verdict != "fits")


def test_a_budget_too_small_says_what_would_do():
    ran = plan("--gpus 1 --mem 100M --json")
    smallest = ran.json["smallest"]
    assert (ran.status, ran.json["candidates"]) == (1, [])
    assert "The smallest job" in plan("--gpus 1 --mem 100M").words
    need = smallest["stages"][0]["device_mib"] + smallest["error_mib"]
    assert plan(f"--gpus 1 --mem {need + 1:.0f}M").status == 0
    assert plan(f"--gpus 1 --mem {need - 1:.0f}M").status == 1


def test_nothing_is_proposed_with_a_flag_that_is_not_modelled():
    ran = plan("--gpus 2 --mem 40G -- --use-torch-fsdp2")
    assert ran.status == 1
    assert "--use-torch-fsdp2, whose memory is not modelled" in ran.words


def test_the_defaults_are_stated_until_they_are_fixed():
    assert "bf16; sequence 2,048; vocabulary 50,257" in plan("--gpus 1 --mem 40G").words
    assert "fp16; sequence 512; vocabulary 30,522" in plan("--mem 16G --family bert").words
    assert "sequence 2,048" not in plan("--gpus 1 --mem 40G -- --seq-length 1024").words


def test_trainium_says_that_it_is_uncalibrated():
    assert "uncalibrated" in plan("--neuron-cores 32").words


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--gpus 0", "--gpus must be from 1 to 131,072, not 0"),
        ("--gpus 1000000 --gpu H100", "--gpus must be from 1 to 131,072"),
        ("--gpus two", "'two' is not a whole number"),
        ("--gpus 2 --mem lots", "--mem: 'lots' is not a size"),
        ("--gpus 2 --mem", "--mem: expected one argument"),
        ("--gpu H100-80G", "Did you mean H100-80GB?"),
        ("--mem 40G --gpuz 2", "Did you mean --gpu"),
        ("--mem 40G --fp16", "Put those at the end, after `--`"),
        ("chek --mem 40G", "Did you mean check?"),
        ("--mem 40G --family t5", "--family is one of gpt, bert"),
        ("--mem 40G --aspect 256:32", "Put the smaller bound first"),
        ("--mem 40G --head-sizes big", "such as 64,128"),
        ("--mem 40G --top 0", "--top must be from 1"),
        ("--mem 40G -- --hiden-size 1024", "Did you mean --hidden-size?"),
        ("--mem 40G -- --seq-length 0", "--seq-length must be at least 1"),
        ("--mem 40G -- --tensor-model-parallel-size 0", "parallel-size must be at least 1"),
        ("--gpus 3 --mem 40G -- --tensor-model-parallel-size 2", "does not divide 3 GPUs"),
        (
            "--gpus 2 --mem 40G -- --num-attention-heads 25 --tensor-model-parallel-size 2",
            "--num-attention-heads 25 is not divisible by --tensor-model-parallel-size 2",
        ),
        ("check --mem 40G -- --num-layers 2", "--hidden-size"),
        ("--neuron-cores 4", "1, 2, 8 and 32"),
        ("--neuron-cores 8 -- --tensor-model-parallel-size 4", "cannot run tensor size 4"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_bad_input_gets_one_message(args, message):
    ran = plan(args)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err
    assert ran.err.count("\n") == 1


@pytest.mark.parametrize("command", ["", "check", "devices"])
def test_every_help_has_an_example(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    ran = plan(f"{command} --help")
    assert ran.status == 0
    assert f"\n  plan {command}" in ran.out.partition("Example")[2]
    assert max(map(len, ran.out.splitlines())) <= 80


def test_devices_lists_what_the_budget_options_take():
    listing = plan("devices --json").json
    assert {"A100-40GB", "Trainium1"} <= {row["name"] for row in listing["devices"]}
    shown = plan("devices").out
    for option, rows in (("--gpu", listing["devices"]), ("--instance", listing["instances"])):
        for row in rows:
            assert row["name"] in shown
            assert plan(f"check {option} {row['name']} --json -- {BY_HAND}").status in (0, 1)


@pytest.mark.slow
def test_the_trace_of_the_main_jobs_winner_fits():
    (suggested,) = [
        command
        for command in plan(f"--gpus 2 --mem 40G -- {MAIN_JOB}").commands
        if "--trace" in command
    ]
    traced = plan(["check", "--json", *suggested[1:]]).json
    assert (traced["evidence"], traced["verdict"]) == ("traced", "fits")
    assert traced["parameters"] >= 3.6e9
