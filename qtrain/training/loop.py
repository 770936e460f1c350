"""The training loop."""

import gc
import logging
import shlex
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from tqdm import tqdm

from qtrain.distributed.agreement import from_every_rank
from qtrain.errors import located
from qtrain.training.commands.calibrating_kv import calibrate_run
from qtrain.training.data.batches import Step
from qtrain.training.run import Run
from qtrain.training.settings import TrainSettings
from qtrain.training.step import Update
from qtrain.training.stopping import StopRequest

logger = logging.getLogger(__name__)


def train(settings: TrainSettings) -> None:
    with ExitStack() as locks:
        run = Run(settings, locks)
        _train(run)
        if run.settings.kv_bits and run.accelerator.is_main_process:
            finished = run.output.folder, run.examples, run.settings
            del run  # calibration loads the model as it will be served, which needs the memory
            gc.collect()
            calibrate_run(*finished)


def _train(run: Run) -> None:
    total = run.total_steps()
    done = run.begin(total)
    if done == 0:
        run.report("Before training", done)
    run.replicas.model.train()
    with StopRequest() as request:
        done = _make_updates(run, done, total, request)

    if number := max(from_every_rank(request.signal)):
        run.close()
        launch = "qtrain train" if run.accelerator.num_processes == 1 else "launch it as before, with"
        logger.warning(
            f"Stopped by {signal.Signals(number).name} and saved at step {done} of {total}. "
            f"To continue: {launch} --output_dir {shlex.quote(str(run.output.folder))} --resume"
        )
        sys.exit(128 + number)
    run.finish(done)


def _make_updates(run: Run, done: int, total: int, request: StopRequest) -> int:
    """Until the last, or a request to stop. Return how many there are now, all of them saved."""
    settings, is_alone, saved = run.settings, run.accelerator.num_processes == 1, done

    def wants_to_stop() -> bool:
        return bool(request.signal or run.output.fault)

    def must_stop() -> bool:
        """A process that has no others to agree with need not wait for the next update's vote."""
        return is_alone and wants_to_stop()

    with tqdm(total=total, initial=done, unit="step", disable=not run.accelerator.is_main_process) as progress:
        for step in run.steps(done, total):
            if done and run.evaluates_at(done):  # after the save, which a stop must not have to wait for
                loss = run.evaluate(done)
                if run.accelerator.is_main_process and not request.signal:
                    progress.write(f"Held-out loss at step {done}: {loss:.4f}")
                if must_stop():
                    break

            done += 1
            update, speed = _logged_update(run, step, done, total, wants_to_stop)
            if done == total or (settings.save_steps and done % settings.save_steps == 0):
                run.save(saved := done)
            if update.is_last or must_stop():
                break
            if not request.signal:  # which may have ended the reader of a pipe
                progress.set_postfix(loss=f"{update.loss:.3f}", tokens_per_s=round(speed), refresh=False)
                progress.update()
        if saved < done:
            run.save(done)
    return done


def _logged_update(
    run: Run, step: Step, number: int, total: int, wants_to_stop: Callable[[], bool]
) -> tuple[Update, float]:
    """`number` counts from 1. Return the update, and its speed in tokens a second."""
    started, learning_rate = time.perf_counter(), run.settings.learning_rate_at(number - 1, total)
    for group in run.replicas.optimizer.param_groups:
        group["lr"] = learning_rate
    with located(f"step {number}"):
        update = run.update(step, wants_to_stop)
    seconds = time.perf_counter() - started

    speed = round(step.tokens / seconds, 1)
    metrics = {"loss": update.loss, "grad_norm": update.grad_norm, "tokens_per_s": speed}
    metrics |= {"learning_rate": learning_rate, "tokens": step.tokens, "seconds": round(seconds, 6)}
    run.log(number, **metrics, **run.traffic())
    return update, speed
