"""Tests that need a program or a package which a plain install lacks."""

import os

import pytest


def require(found, name):
    """Give back `found`. Without it skip the test, or fail it in CI, which installs everything."""
    if found:
        return found
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{name} is missing, and CI must run every test", pytrace=False)
    pytest.skip(f"needs {name}")
