"""What holds for every test."""

import os
from functools import cache

import pytest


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
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests and their ranks already share the cores


@cache
def cuda_devices():
    import torch

    return torch.cuda.device_count()


def pytest_runtest_setup(item):
    """`@pytest.mark.gpu` needs one GPU, and `@pytest.mark.gpu(2)` two."""
    if marker := item.get_closest_marker("gpu"):
        (needed,) = marker.args or (1,)
        if cuda_devices() < needed:
            pytest.skip(f"needs {needed} CUDA GPU(s); this machine has {cuda_devices()}")
