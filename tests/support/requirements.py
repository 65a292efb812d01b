"""Tests that need root or a program are skipped without them, except in CI, where they fail."""

import os
import shutil

import pytest


def needs(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program)]
    missing += ["root"] * (root and os.geteuid() != 0)
    skips = bool(missing) and not os.environ.get("CI")
    return pytest.mark.skipif(skips, reason=f"needs {' and '.join(missing)}")
