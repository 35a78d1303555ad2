"""What holds for every test."""

import fcntl
import os
import subprocess
import sysconfig
from functools import cache
from importlib.util import find_spec

import pytest

from tests.support.tools import require


def pytest_configure():
    """No test, and no process that one starts, can reach a real cloud account."""
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN"):
        os.environ.pop(name, None)
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AZURE_CORE_COLLECT_TELEMETRY="false",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
    # `plan` and `sweep` are this environment's, whether or not it was activated.
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests and their ranks already share the cores


@cache
def cuda_devices():
    import torch

    return torch.cuda.device_count()


def pytest_runtest_setup(item):
    """`@pytest.mark.gpu` needs one GPU, and `@pytest.mark.gpu(2)` two."""
    if item.get_closest_marker("newest"):
        require(find_spec("megatron.training"), "the newest megatron-core, on Python 3.12")
    if marker := item.get_closest_marker("gpu"):
        (needed,) = marker.args or (1,)
        if cuda_devices() < needed:
            pytest.skip(f"needs {needed} CUDA GPU(s); this machine has {cuda_devices()}")


@pytest.fixture(scope="session")
def real_sweep(tmp_path_factory):
    """The main job's folder. It is run once for all of pytest's workers, so only read it."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with (shared / "real-sweep.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "real-sweep.done").exists():
            command = ["sweep", "run", "goingbig.yaml"]
            hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # the same sweep on every machine
            done = subprocess.run(command, cwd=shared, env=hidden, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            (shared / "real-sweep.done").touch()
    return shared / "runs/goingbig"
