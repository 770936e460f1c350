"""The training loop."""

import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, set_seed
from tqdm import tqdm

from qtrain.errors import QtrainError, located
from qtrain.fused.optimize import is_optimized, optimize
from qtrain.training import inputs, run_folder
from qtrain.training.adapters import add_adapters, restore_adapter, save_adapter, untrained_tokens
from qtrain.training.data.batches import Batching, Step
from qtrain.training.data.encoding import Encoder
from qtrain.training.data.examples import fingerprint
from qtrain.training.inference import answer, summed_loss
from qtrain.training.launch import choose_dtype, start_accelerator
from qtrain.training.planning import prepare
from qtrain.training.settings import TrainSettings
from qtrain.training.state import capture_state, restore_state
from qtrain.training.step import Update, train_step
from qtrain_kernels.runtime import uses_triton

logger = logging.getLogger(__name__)


def train(settings: TrainSettings) -> None:
    run = Run(settings)
    settings, total = run.settings, run.total_steps()
    done = run.begin(total)
    if done == 0:
        run.report("Before training", done)

    run.model.train()
    with tqdm(total=total, initial=done, unit="step", disable=not run.accelerator.is_main_process) as progress:
        for step in run.steps(done, total):
            started, learning_rate = time.perf_counter(), settings.learning_rate_at(done, total)
            for group in run.optimizer.param_groups:
                group["lr"] = learning_rate
            done += 1
            with located(f"step {done}"):
                update = run.update(step)
            speed = round(step.tokens / (time.perf_counter() - started), 1)
            run.log(done, **update._asdict(), tokens_per_s=speed, learning_rate=learning_rate)
            progress.set_postfix(loss=f"{update.loss:.3f}", tokens_per_s=round(speed), refresh=False)
            progress.update()

            if run.held_out and settings.eval_steps and done % settings.eval_steps == 0 and done < total:
                progress.write(f"Held-out loss at step {done}: {run.evaluate(done):.4f}")
            if done == total or (settings.save_steps and done % settings.save_steps == 0):
                run.save(done)
    run.finish(done)


class Run:
    """Everything that the loop works with. Building it checks all the inputs and writes nothing."""

    def __init__(self, settings: TrainSettings) -> None:
        folder = run_folder.choose_folder(settings.output_dir, settings.resume)
        self.accelerator = accelerator = start_accelerator(settings, folder)
        (self.folder,) = broadcast_object_list([folder])
        self.settings = settings = inputs.resolve(settings)
        run_folder.check_same_run(self.folder, settings)

        self.tokenizer = inputs.load_tokenizer(settings)
        encoder = Encoder(self.tokenizer, settings.template_date)
        self.examples, self.held_out = inputs.load_examples(settings, encoder), inputs.load_held_out(settings, encoder)
        self.fingerprint = fingerprint(self.examples)

        base = inputs.load_base(settings, choose_dtype(settings), accelerator.device)
        set_seed(settings.seed)
        self.adapted = add_adapters(base, settings, untrained_tokens(base, self.tokenizer, self.examples))
        optimize(self.adapted, settings.compute)

        if settings.packing and not is_optimized(self.adapted):
            logger.warning("Only fused models keep packed examples apart, so each row holds one example.")
        assert settings.max_length is not None
        self.batching = Batching(
            settings.max_length,
            settings.packing and is_optimized(self.adapted),
            settings.batch_size,
            settings.grad_accum,
            accelerator.process_index,
            accelerator.num_processes,
        )
        self.order_seed = settings.seed if settings.shuffle else None
        shape = self.batching.largest_shape(self.examples)
        self.model, self.optimizer, self.replay = prepare(accelerator, self.adapted, settings, *shape)
        set_seed(settings.seed, device_specific=True)

    def total_steps(self) -> int:
        epochs = itertools.islice(self.batching.epochs(self.examples, self.order_seed), self.settings.epochs)
        return self.settings.max_steps or sum(map(len, epochs))

    def steps(self, done: int, total: int) -> Iterator[Step]:
        every_step = itertools.chain.from_iterable(self.batching.epochs(self.examples, self.order_seed))
        return map(self.batching.step, itertools.islice(every_step, done, total))

    def begin(self, total: int) -> int:
        """Restore the last checkpoint, if there is one, and return the number of updates made."""
        done = 0
        if checkpoint := run_folder.last_checkpoint(self.folder):
            done = restore_state(self.accelerator, self.adapted, self.optimizer, checkpoint, self.fingerprint)
            if done > total:
                raise QtrainError(f"{self.folder} has made {done} updates already, more than the {total} asked for")
            restore_adapter(self.adapted, checkpoint)
        if self.settings.resume:
            logger.info(f"Resuming from {checkpoint}." if checkpoint else "No checkpoint yet: starting from step 0.")

        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.folder.mkdir(parents=True, exist_ok=True)
            run_folder.write_settings(self.folder, self.settings)
            run_folder.rewind_metrics(self.folder, done)
        self.accelerator.init_trackers("qtrain", {name: str(value) for name, value in vars(self.settings).items()})
        trained = sum(parameter.numel() for parameter in self.adapted.parameters() if parameter.requires_grad)
        kernels = "Triton kernels" if uses_triton(self.accelerator.device) else "PyTorch code"
        logger.info(f"Training {trained:,} parameters for {total} steps on {self.accelerator.device}, with {kernels}.")
        return done

    def update(self, step: Step) -> Update:
        try:
            return train_step(
                self.accelerator, self.model, self.optimizer, step, self.settings.max_grad_norm, self.replay
            )
        except torch.OutOfMemoryError as error:
            budget = "a lower memory_gib than the plan's peak, or " if is_optimized(self.adapted) else ""
            raise QtrainError(
                f"the GPU ran out of memory. Pass {budget}gradient_checkpointing, or lower batch_size or max_length"
            ) from error

    def log(self, done: int, **metrics: Any) -> None:
        if self.accelerator.is_main_process:
            run_folder.append_metrics(self.folder, {"step": done, **metrics})
        self.accelerator.log({name: value for name, value in metrics.items() if value is not None}, step=done)

    def evaluate(self, done: int) -> float:
        if self.replay:
            self.replay.release()
        total = self.accelerator.reduce(summed_loss(self.adapted, self.held_out, self.batching), "sum")
        loss = total.item() / sum(example.targets for example in self.held_out)
        self.log(done, eval_loss=loss)
        return loss

    def report(self, moment: str, done: int) -> None:
        """Print the held-out loss, and the answer to the first held-out prompt."""
        if not self.held_out:
            return
        self.accelerator.print(f"{moment}: held-out loss {self.evaluate(done):.4f}", flush=True)
        prompt = self.held_out[0].ids[: self.held_out[0].trained.argmax()].tolist()
        length = min(self.settings.sample_tokens, self.batching.max_length - len(prompt))
        if self.accelerator.is_main_process and len(prompt) > 1 and length:
            if done == 0:
                print(f"  Prompt: {self.tokenizer.decode(prompt)!r}")
            with self.accelerator.autocast():
                print(f"  Answer: {answer(self.adapted, self.tokenizer, prompt, length)!r}", flush=True)

    def save(self, done: int) -> None:
        state = capture_state(self.accelerator, self.adapted, self.optimizer, done, self.fingerprint)
        if self.accelerator.is_main_process:
            with run_folder.new_checkpoint(self.folder, done) as checkpoint:
                save_adapter(self.model, checkpoint)
                self.tokenizer.save_pretrained(checkpoint)
                run_folder.write_settings(checkpoint, self.settings)
                torch.save(state, checkpoint / run_folder.STATE_FILE)

    def finish(self, done: int) -> None:
        if self.accelerator.is_main_process and (checkpoint := run_folder.last_checkpoint(self.folder)):
            run_folder.publish(checkpoint, self.folder)
        self.report("After training", done)
        self.accelerator.print(f"The adapter is in {self.folder}")
        # If DDP outlives the process group, its destructor waits for gloo's threads while holding the GIL they need.
        self.model = self.adapted
        self.accelerator.free_memory()
        self.accelerator.end_training()
