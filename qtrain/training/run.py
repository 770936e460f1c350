"""One run of the trainer: what the loop works with, and what it does between updates."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import set_seed
from tqdm import tqdm

from qtrain.checkpoints.skeleton import language_model_of
from qtrain.distributed.agreement import failing_together, from_every_rank, require_same
from qtrain.distributed.sequence import enable_sequence_parallel, split_of
from qtrain.errors import QtrainError
from qtrain.fused.optimize import is_optimized, optimize
from qtrain.fused.placement import keeps_any_on_host
from qtrain.training import calibrating_kv, inputs, launch, run_folder
from qtrain.training.adapters import add_adapters, restore_adapter, save_adapter, untrained_tokens
from qtrain.training.data.batches import Batching, Step
from qtrain.training.data.encoding import Encoder
from qtrain.training.data.examples import fingerprint
from qtrain.training.inference import answer, summed_loss
from qtrain.training.planning import prepare
from qtrain.training.settings import TrainSettings
from qtrain.training.state import capture_state, read_state, restore_state
from qtrain.training.step import Update, train_step
from qtrain.training.tokenizer import load_tokenizer
from qtrain_kernels.runtime import uses_triton

logger = logging.getLogger(__name__)

# Machines may differ in these. The data is compared by its tokens.
_LOCAL_SETTINGS = {"model", "data", "eval_data", "chat_template", "template_date", "output_dir", "memory_gib"}


class Run:
    """Building it checks all the inputs and writes nothing. Every rank must make the same calls."""

    def __init__(self, settings: TrainSettings) -> None:
        self.replicas = launch.start(settings)
        self.accelerator = accelerator = self.replicas.accelerator
        with failing_together():
            folder = run_folder.choose_folder(settings.output_dir, settings.resume)
        self.folder = folder if settings.output_dir else from_every_rank(folder)[0]
        with failing_together():
            self._load(settings)
        settings = self.settings
        self._require_same_inputs()

        group_size = settings.sequence_parallel
        if group_size > 1:
            enable_sequence_parallel(self.adapted, group_size, settings.sp_codec)
        self._split, self._bytes_logged = split_of(language_model_of(self.adapted)), (0, 0)

        if settings.packing and not is_optimized(self.adapted):
            logger.warning("Only fused models keep packed examples apart, so each row holds one example.")
        assert settings.max_length is not None
        self.batching = Batching(
            settings.max_length,
            settings.packing and is_optimized(self.adapted),
            settings.batch_size,
            settings.grad_accum,
            accelerator.process_index // group_size,
            accelerator.num_processes // group_size,
        )
        self.order_seed = settings.seed if settings.shuffle else None
        self.replay = prepare(self.replicas, self.adapted, settings, *self.batching.largest_shape(self.examples))
        set_seed(settings.seed, device_specific=True)

    def _load(self, settings: TrainSettings) -> None:
        self.settings = settings = inputs.resolve(settings)
        run_folder.check_same_run(self.folder, settings)
        self.tokenizer = load_tokenizer(settings)
        encoder = Encoder(self.tokenizer, settings.template_date)
        self.examples, self.held_out = inputs.load_examples(settings, encoder), inputs.load_held_out(settings, encoder)
        self.fingerprint = fingerprint(self.examples)

        dtype, device = launch.choose_dtype(settings), self.accelerator.device
        on_host = keeps_any_on_host(backend=settings.backend) or self.replicas.shards_base
        base = inputs.load_base(settings, dtype, device, on_host)
        set_seed(settings.seed)
        self.adapted = add_adapters(base, settings, untrained_tokens(base, self.tokenizer, self.examples))
        optimize(self.adapted, settings.compute)
        if settings.kv_bits:
            calibrating_kv.check_run(self.adapted, self.examples, settings)
        self._trained_size = sum(weight.numel() for weight in self.adapted.parameters() if weight.requires_grad)

        self._checkpoint, self._state = run_folder.last_checkpoint(self.folder), None
        if self._checkpoint:
            self._state = read_state(self._checkpoint, self.fingerprint, self.accelerator.num_processes)
            restore_adapter(self.adapted, self._checkpoint)  # while the model is still whole

    def _require_same_inputs(self) -> None:
        last = {"the last checkpoint": self._checkpoint and self._checkpoint.name}
        require_same(last, advice="; to resume, every machine needs the run's folder")
        facts = {name: value for name, value in vars(self.settings).items() if name not in _LOCAL_SETTINGS}
        facts["dtype"] = launch.choose_dtype(self.settings)
        facts["the kind of launch"] = self.replicas.name
        facts["the number of parameters"] = sum(parameter.numel() for parameter in self.adapted.parameters())
        facts["the fingerprint of data"] = self.fingerprint
        facts["the fingerprint of eval_data"] = fingerprint(self.held_out)
        require_same(facts)

    def total_steps(self) -> int:
        epochs = itertools.islice(self.batching.epochs(self.examples, self.order_seed), self.settings.epochs)
        return self.settings.max_steps or sum(map(len, epochs))

    def steps(self, done: int, total: int) -> Iterator[Step]:
        every_step = itertools.chain.from_iterable(self.batching.epochs(self.examples, self.order_seed))
        return map(self.batching.step, itertools.islice(every_step, done, total))

    def begin(self, total: int) -> int:
        """Take up the last checkpoint's state, if there is one, and return the number of updates made."""
        state, self._state = self._state, None
        if (done := state["step"] if state else 0) > total:
            raise QtrainError(f"{self.folder} has made {done} updates already, more than the {total} asked for")
        if state:
            restore_state(self.replicas, self.adapted, state)
        if self.settings.resume:
            logger.info(f"Resuming from {self._checkpoint}." if state else "No checkpoint yet: starting from step 0.")

        with failing_together():
            if self.accelerator.is_main_process:
                self.folder.mkdir(parents=True, exist_ok=True)
                run_folder.write_settings(self.folder, self.settings)
                run_folder.rewind_metrics(self.folder, done)
        launch.start_trackers(self.accelerator, self.settings, self.folder)
        kernels = "Triton kernels" if uses_triton(self.accelerator.device) else "PyTorch code"
        logger.info(
            f"Training {self._trained_size:,} parameters for {total} steps on {self._layout()}, with {kernels}."
        )
        return done

    def _layout(self) -> str:
        processes, device = self.accelerator.num_processes, self.accelerator.device
        if processes == 1 and not self.replicas.has_hooks:
            return str(device)
        split = f", rows split {self._split.size} ways in {self.settings.sp_codec}" if self._split else ""
        return f"{processes} x {device.type} under {self.replicas.name}{split}"

    def update(self, step: Step) -> Update:
        try:
            return train_step(self.replicas, step, self.replay)
        except torch.OutOfMemoryError as error:
            budget = "a lower memory_gib than the plan's peak, or " if is_optimized(self.adapted) else ""
            raise QtrainError(
                f"the GPU ran out of memory. Pass {budget}gradient_checkpointing, or lower batch_size or max_length"
            ) from error

    def traffic(self) -> dict[str, int]:
        """What this rank's attention has sent since the last call, and what its codec spared."""
        if not self._split:
            return {}
        before, self._bytes_logged = self._bytes_logged, (self._split.exchange.sent, self._split.exchange.saved)
        return {"bytes_sent": self._bytes_logged[0] - before[0], "bytes_saved": self._bytes_logged[1] - before[1]}

    def log(self, done: int, **metrics: Any) -> None:
        if self.accelerator.is_main_process:
            run_folder.append_metrics(self.folder, {"step": done, **metrics})
        self.accelerator.log({name: value for name, value in metrics.items() if value is not None}, step=done)

    def evaluate(self, done: int) -> float:
        if self.replay:
            self.replay.release()
        total = self.accelerator.reduce(summed_loss(self.adapted, self.held_out, self.batching), "mean")
        loss = total.item() * self.batching.world_size / sum(example.targets for example in self.held_out)
        self.log(done, eval_loss=loss)
        return loss

    def report(self, moment: str, done: int) -> None:
        """Print the held-out loss, and the answer to the first held-out prompt."""
        if not self.held_out:
            return
        self.accelerator.print(f"{moment}: held-out loss {self.evaluate(done):.4f}", flush=True)
        prompt = self.held_out[0].ids[: self.held_out[0].trained.argmax()].tolist()
        length = min(self.settings.sample_tokens, self.batching.max_length - len(prompt))
        in_step = self.replicas.shards_base  # each token then needs every rank's weights
        if (self.accelerator.is_main_process or in_step) and len(prompt) > 1 and length:
            if done == 0:
                self.accelerator.print(f"  Prompt: {self.tokenizer.decode(prompt)!r}")
            with self.accelerator.autocast():
                text = answer(self.adapted, self.tokenizer, prompt, length, in_step=in_step)
            self.accelerator.print(f"  Answer: {text!r}", flush=True)

    def save(self, done: int) -> None:
        """All that needs other ranks is gathered before anything is written."""
        state, weights = capture_state(self.replicas, self.adapted, done, self.fingerprint), self.replicas.weights()
        with failing_together():
            if self.accelerator.is_main_process:
                with run_folder.new_checkpoint(self.folder, done) as checkpoint:
                    save_adapter(self.adapted, checkpoint, weights)
                    self.tokenizer.save_pretrained(checkpoint)
                    run_folder.write_settings(checkpoint, self.settings)
                    torch.save(state, checkpoint / run_folder.STATE_FILE)

    def finish(self, done: int) -> None:
        if self.accelerator.is_main_process and (checkpoint := run_folder.last_checkpoint(self.folder)):
            run_folder.publish(checkpoint, self.folder)
        self.report("After training", done)
        if self._split:
            sent, saved = (tqdm.format_sizeof(count, "B") for count in self._bytes_logged)
            logger.info(f"Each rank's attention sent {sent}; the codec {self.settings.sp_codec} saved {saved}.")
        self.accelerator.print(f"The adapter is in {self.folder}")
        self.replay = None
        self.replicas.close()
        self.accelerator.end_training()
