"""What a test does when something it needs is not installed."""

import os
import shutil

import pytest


def missing(what):
    """Skip on a developer's machine, but fail in CI, where a skip would hide a lost check."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing; `make test` should have installed it")
    pytest.skip(f"{what} is missing")


def require_tool(name):
    return shutil.which(name) or missing(name)
