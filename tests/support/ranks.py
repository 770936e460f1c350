"""Runs a function as the ranks of a real process group, on loopback.

Ranks on CPUs fork from a server that has done the imports, which would otherwise take most of each test's time.
"""

import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from support.processes import ROOT, environment, run_python

CONFIGS = ROOT / "recipes" / "accelerate"
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


class RankFailed(Exception):
    pass


def run_ranks(count, function, *arguments, variables=None, gpu=False, may_fail=False, timeout=300):
    """Return each rank's result. With `may_fail`, a rank that failed gives a `RankFailed`, and none is stopped."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    context = multiprocessing.get_context("spawn") if gpu else _fork_server()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(rank)) for rank in range(count)]
        own = [shared | {"RANK": rank, "LOCAL_RANK": rank} | (variables or {}) for rank in range(count)]
        jobs = [(each, path, function, arguments) for each, path in zip(own, paths, strict=True)]
        ranks = [context.Process(target=_run, args=job) for job in jobs]
        try:
            for rank in ranks:
                rank.start()
            deadline = time.monotonic() + timeout
            while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
                if not may_fail and any(rank.exitcode for rank in ranks):
                    break
                assert multiprocessing.connection.wait(running, deadline - time.monotonic()), "the ranks hung"
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        results = [
            pickle.loads(path.read_bytes()) if path.exists() else RankFailed(f"exit status {rank.exitcode}")
            for rank, path in zip(ranks, paths, strict=True)
        ]
    failures = [f"rank {rank}: {result}" for rank, result in enumerate(results) if isinstance(result, RankFailed)]
    assert may_fail or not failures, "\n".join(failures)
    return results


def joined_ranks(count, function, *arguments, **options):
    """The same, for a function that expects the process group to have been started."""
    return run_ranks(count, _in_group, function, *arguments, **options)


def run_alone(function, *arguments, timeout=300):
    """In a process that is no rank, and may be signalled. Return its exit status and all that it printed."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = _fork_server().Process(target=_run_alone, args=(log.name, function, arguments))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, "the process hung"
        finally:
            process.kill()
            process.join()
        return process.exitcode, log.read()


def run_program(*arguments):
    """As `python` would, given a script or `-m` and a module. Return what it printed."""
    if torch.cuda.is_available():  # which the server hides
        return run_python(*arguments)
    with tempfile.NamedTemporaryFile("r") as out:
        status, log = run_alone(_run_program, out.name, *map(str, arguments))
        assert status == 0, log[-6000:]
        return out.read()


@functools.cache
def launcher_variables(config, *flags):
    """What `accelerate launch` tells its ranks, given one of the recipes' configurations."""
    from accelerate.commands.launch import launch_command, launch_command_parser

    if config.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    flags = ["--config_file", str(CONFIGS / f"{config}.yaml"), "--main_process_port", str(free_port()), *flags]
    seen = {}
    with mock.patch.dict(os.environ), mock.patch("torch.distributed.run.run", lambda _: seen.update(os.environ)):
        launch_command(launch_command_parser().parse_args([*flags, "script.py"]))
    assert seen, "the launcher would start a single process"
    return {name: value for name, value in seen.items() if name.startswith(("ACCELERATE_", "FSDP_"))}


def join_as_on_gpus():
    """On CPUs Accelerate would ignore FSDP2 and DeepSpeed. Call this in a rank, before anything else starts it."""
    PartialState(cpu=True).device = torch.device("cpu")  # not "cpu:0", onto which `Trainer` may fail to load a state
    if "ACCELERATE_USE_FSDP" in os.environ:
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    if "ACCELERATE_USE_DEEPSPEED" in os.environ:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED


def shard_tiny_models(deepspeed_plugin):
    """Or ZeRO-3 leaves them gathered, and a missing fetch would go unseen."""
    sizes = ["param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size"]
    zero = deepspeed_plugin.deepspeed_config["zero_optimization"]
    zero |= {f"stage3_{key}": 0 for key in sizes} | {"reduce_bucket_size": 10**5}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@functools.cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.warm"])
    with mock.patch.dict(os.environ, environment(**_NO_GPU), clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(variables, path, function, arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    torch.manual_seed(0)
    log = path.with_suffix(".log").open("w+")
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    try:
        path.write_bytes(pickle.dumps(function(*arguments)))
    except (Exception, SystemExit):  # noqa: BLE001 (the test's process raises it)
        printed = path.with_suffix(".log").read_text()[-2000:]
        path.write_bytes(pickle.dumps(RankFailed(printed + traceback.format_exc())))
        sys.exit(1)


def _run_alone(log, function, arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts its background jobs deaf to it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as does nohup to this
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    function(*arguments)


def _run_program(out, *arguments):
    os.dup2(os.open(out, os.O_WRONLY), sys.stdout.fileno())
    is_module = arguments[0] == "-m"
    sys.argv = list(arguments[is_module:])
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def _in_group(function, *arguments):
    dist.init_process_group("gloo")
    result = function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result
