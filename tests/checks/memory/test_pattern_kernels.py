"""The fused memory kernels, without a GPU."""

import os
import subprocess
import sys

import pytest
from machine import LAB

pytestmark = pytest.mark.process


def triton_checks(action, **variables):
    command = [sys.executable, LAB / "triton_checks.py", action]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_they_write_and_find_what_torch_does():
    assert triton_checks("interpret", TRITON_INTERPRET="1") == ["same as torch"] * 8


def test_they_compile_for_hopper(tmp_path):
    assert triton_checks("compile", TRITON_CACHE_DIR=str(tmp_path)) == ["built for sm_90"] * 12
