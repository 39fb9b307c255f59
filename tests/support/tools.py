"""Programs that some tests need. `.ci/run` installs them, so there a missing one is a failure."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def tool(name):
    unpacked = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yb-extract/tools/bin"
    if found := shutil.which(name) or shutil.which(name, path=unpacked):
        return found
    reason = f"{name} is missing; `scripts/test-tools.sh` installs it"
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)


def run_tool(name, *arguments, stdin="", **options):
    command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
