"""The training loop."""

import gc
import logging
import shlex
import signal
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

from qtrain.data.batches import Step
from qtrain.distributed.agreement import from_every_rank, largest_of
from qtrain.errors import QtrainError, located
from qtrain.settings import TrainSettings
from qtrain.training.kv_codebooks import calibrate_run
from qtrain.training.progress import Progress
from qtrain.training.run import Run
from qtrain.training.saving import Saving
from qtrain.training.step import set_learning_rate
from qtrain.training.stopping import StopRequest

logger = logging.getLogger(__name__)


def train(settings: TrainSettings) -> None:
    request = StopRequest()
    with ExitStack() as locks:
        run = Run(settings, locks)
        _train(run, request)
        if run.settings.kv_bits and run.accelerator.is_main_process:
            finished = run.output.folder, run.examples, run.settings
            del run  # calibration loads the model as it will be served, which needs the memory
            gc.collect()
            calibrate_run(*finished)


def _train(run: Run, request: StopRequest) -> None:
    total = run.total_steps()
    done = run.begin(total)
    if done == 0 and run.held_out:
        run.report("Before training", done, run.evaluate(done))
    run.strategy.model.train()
    progress = Progress(done, total, run.accelerator.is_main_process, request.hang_up)
    with request.heeded(partial(_rescue, run, total)), closing(progress):
        done = _make_updates(run, done, total, request, progress)

    if number := max(from_every_rank(request.signal)):
        logger.warning(f"Stopped by {signal.Signals(number).name} and saved {_how_to_continue(run, done, total)}")
        run.close()
        sys.exit(128 + number)
    run.finish(done)


def _make_updates(run: Run, done: int, total: int, request: StopRequest, progress: Progress) -> int:
    """Until the last, an early stop or a request for one. Return how many there are now, all of them saved."""
    saving = Saving(run, done)
    for step in run.steps(done, total):
        if done and run.evaluates_at(done):
            saving.hold(done)
            progress.say(f"Held-out loss at step {done}: {run.evaluate(done):.4f}")
            if run.is_best(done):
                saving.save(done)
            if run.has_lost_patience():
                progress.say(f"Stopping early: {run.settings.patience} evaluations have not lowered the held-out loss.")
                break
            if any(_agree(run, request.signal)):
                break

        saving.before_update(done, step.tokens)
        done += 1
        loss, seconds = _logged_update(run, step, done, total)
        progress.advance(loss, step.tokens / seconds)
        must_stop, seconds, unsaved_minutes = _agree(run, request.signal, seconds, saving.unsaved_minutes())
        saving.after_update(step.tokens, seconds)
        if must_stop:
            break
        if done < total and saving.is_due(done, unsaved_minutes):
            saving.save(done)
    else:
        saving.hold(done)
        run.require_working_adapter(done)
    saving.save(done)
    return done


def _logged_update(run: Run, step: Step, number: int, total: int) -> tuple[float, float]:
    """`number` counts from 1. Return the loss, and the seconds that the update took."""
    started, learning_rate = time.perf_counter(), run.settings.learning_rate_at(number - 1, run.warmup, total)
    set_learning_rate(run.strategy.optimizer, learning_rate)
    with located(f"step {number}"):
        update = run.update(step)
    seconds = time.perf_counter() - started

    metrics = {"loss": update.loss, "grad_norm": update.grad_norm, "tokens_per_s": round(step.tokens / seconds, 1)}
    metrics |= {"learning_rate": learning_rate, "tokens": step.tokens, "seconds": round(seconds, 6)}
    run.log(number, **metrics, **run.traffic())
    return update.loss, seconds


def _agree(run: Run, *own: float) -> list[float]:
    """Each value's largest on any rank. The same message tells them all if the writer could not log."""
    has_fault, *agreed = largest_of([bool(run.output.fault), *own], run.accelerator.device)
    if has_fault:
        run.output.raise_fault()
    return agreed


def _rescue(run: Run, total: int) -> None:
    """In the watcher's thread. If it fails, the work in flight may still end in time for another try."""
    try:
        if done := run.output.save_held():
            logger.warning(f"\nAsked to stop while busy, and saved {_how_to_continue(run, done, total)}")
    except (QtrainError, OSError) as error:
        logger.error(f"\nAsked to stop while busy, and could not save: {error}")


def _how_to_continue(run: Run, done: int, total: int) -> str:
    launch = "qtrain train" if run.accelerator.num_processes == 1 else "launch it as before, with"
    folder = shlex.quote(str(run.output.folder))
    return f"at step {done} of {total}. To continue: {launch} --output_dir {folder} --resume"
