import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**variables):
    """For a child that imports this checkout and, like a user's process, does not interpret kernels."""
    paths = [str(ROOT), str(ROOT / "kernels"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables


def run_python(*arguments, timeout=900, **variables):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result
