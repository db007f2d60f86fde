"""Runs tests/buckets in one loopback-only network namespace, beside one SeaweedFS server."""

import sys

import pytest

from tests.utils.seaweedfs import run_with_server


@pytest.mark.parametrize("markers", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_buckets(markers, tmp_path):
    pytest.importorskip("obstore")
    command = [sys.executable, "-m", "pytest", "tests/buckets", "-q", "-m", markers]
    command += [f"--basetemp={tmp_path}/tests", "-p", "no:cacheprovider"]
    assert run_with_server(command, timeout=1200) == 0
