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


def run_python(*arguments, timeout=240, **variables):
    """Return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(**variables), text=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # not kill: a launcher passes this on to its ranks
    assert process.returncode == 0, out[-3000:] + err[-6000:]
    return out
