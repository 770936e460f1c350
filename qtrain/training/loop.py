"""The training loop."""

import gc
import time

from tqdm import tqdm

from qtrain.errors import located
from qtrain.training.calibrating_kv import calibrate_run
from qtrain.training.run import Run
from qtrain.training.settings import TrainSettings


def train(settings: TrainSettings) -> None:
    run = Run(settings)
    _train(run)
    if run.settings.kv_bits and run.accelerator.is_main_process:
        finished = run.folder, run.examples, run.settings
        del run  # calibration loads the model as it will be served, which needs the memory
        gc.collect()
        calibrate_run(*finished)


def _train(run: Run) -> None:
    settings, total = run.settings, run.total_steps()
    done = run.begin(total)
    if done == 0:
        run.report("Before training", done)

    run.replicas.model.train()
    with tqdm(total=total, initial=done, unit="step", disable=not run.accelerator.is_main_process) as progress:
        for step in run.steps(done, total):
            started, learning_rate = time.perf_counter(), settings.learning_rate_at(done, total)
            for group in run.replicas.optimizer.param_groups:
                group["lr"] = learning_rate
            done += 1
            with located(f"step {done}"):
                update = run.update(step)
            speed = round(step.tokens / (time.perf_counter() - started), 1)
            run.log(done, **update._asdict(), tokens_per_s=speed, learning_rate=learning_rate, **run.traffic())
            progress.set_postfix(loss=f"{update.loss:.3f}", tokens_per_s=round(speed), refresh=False)
            progress.update()

            if run.held_out and settings.eval_steps and done % settings.eval_steps == 0 and done < total:
                loss = run.evaluate(done)
                if run.accelerator.is_main_process:
                    progress.write(f"Held-out loss at step {done}: {loss:.4f}")
            if done == total or (settings.save_steps and done % settings.save_steps == 0):
                run.save(done)
    run.finish(done)
