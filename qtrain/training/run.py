"""One run of the trainer: what the loop works with, and what it does between updates."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed
from tqdm import tqdm

from qtrain.checkpoints.config import fit_to_save
from qtrain.checkpoints.folder import at_revision
from qtrain.checkpoints.folder_tokenizer import save_tokenizer
from qtrain.checkpoints.record import record_of, update_record
from qtrain.data.batches import Batching, Step
from qtrain.data.encoding import Example
from qtrain.distributed.agreement import failing_together, from_every_rank
from qtrain.distributed.experts import enable_expert_parallel, expert_group_of
from qtrain.distributed.sequence import enable_sequence_parallel
from qtrain.engine.engine import engine_of
from qtrain.errors import QtrainError, allocating
from qtrain.export.vllm_lora import why_not_vllm_lora
from qtrain.model_parts import language_model_of
from qtrain.settings import TrainSettings
from qtrain.training import inputs, launch
from qtrain.training.adapter_files import save_adapter
from qtrain.training.adapters import adapted_names
from qtrain.training.expert_adapters import least_room
from qtrain.training.inference import answer, summed_loss
from qtrain.training.output import run_folder
from qtrain.training.output.model_card import model_card
from qtrain.training.output.settings_file import write_settings
from qtrain.training.output.state import capture_state, require_finite, restore_state, write_state
from qtrain.training.output.writer import Output, Snapshot
from qtrain.training.planning import prepare
from qtrain.training.run_inputs import RunInputs
from qtrain.training.step import AFTER_DIVERGENCE, Update, train_step
from qtrain.training.trackers import start_trackers
from qtrain_kernels.runtime import uses_triton

logger = logging.getLogger(__name__)

_EVALUATIONS = 10  # of a run that keeps its best adapter, by default


class Run:
    """Building it checks all the inputs and writes nothing. Every rank must make the same calls."""

    def __init__(self, settings: TrainSettings, locks: ExitStack) -> None:
        self.strategy = launch.start(settings)
        self.accelerator = accelerator = self.strategy.accelerator
        self.output = Output(settings, accelerator.is_main_process, locks)
        room = least_room(accelerator.device, settings.memory_gib)
        with failing_together():
            self._inputs = given = RunInputs(settings, self.output.folder, self.strategy, room)
        self.settings = settings = given.settings
        self.adapted, self.tokenizer = given.adapted, given.tokenizer
        self.examples, self.held_out = given.examples, given.held_out
        self._earlier_peak = given.state["peak_bytes"] if given.state else 0
        given.require_same_on_every_rank()

        group_size = settings.sequence_parallel
        if group_size > 1:
            enable_sequence_parallel(self.adapted, group_size, settings.sp_codec)
        if settings.expert_parallel > 1:
            enable_expert_parallel(self.adapted, codec=settings.ep_codec)
        self._engine = engine = engine_of(self.adapted)
        self._split, self._experts = engine.sequence_group if engine else None, expert_group_of(self.adapted)
        groups = {"attention": self._split, "experts": self._experts}
        self._exchanges, self._bytes_logged = {name: each.exchange for name, each in groups.items() if each}, (0, 0)

        if settings.eval_steps and not self.held_out:
            logger.warning("eval_steps is set, but there is no eval_data, so nothing will be evaluated.")
        if settings.packing and not given.packs:
            cause = "The run began unpacked" if given.state else "Packed examples would see each other in this model"
            logger.warning(f"{cause}, so each row holds one example.")
        self.batching = Batching(
            inputs.row_length(settings),
            settings.packing and given.packs,
            settings.batch_size,
            settings.grad_accum,
            accelerator.process_index // group_size,
            accelerator.num_processes // group_size,
        )
        self.order_seed = settings.seed if settings.shuffle else None
        shape = self.batching.largest_shape(self.examples)
        self.strategy = self.strategy.suited_to(self.adapted)
        prepare(self.strategy, self.adapted, settings, *shape, given.teacher.bytes_for(*shape) if given.teacher else 0)
        set_seed(settings.seed, device_specific=True)

    def total_steps(self) -> int:
        if self.settings.max_steps:
            return self.settings.max_steps
        (whole, part), epochs = divmod(self.settings.epochs, 1), self.batching.epochs(self.examples, self.order_seed)
        steps = sum(map(len, itertools.islice(epochs, int(whole))))
        return max(1, steps + (math.ceil(round(part * len(next(epochs)), 6)) if part else 0))

    def steps(self, done: int, total: int) -> Iterator[Step]:
        every_step = itertools.chain.from_iterable(self.batching.epochs(self.examples, self.order_seed))
        return map(self.batching.step, itertools.islice(every_step, done, total))

    def begin(self, total: int) -> int:
        """Take up the last checkpoint's state, if there is one, and return the number of updates made."""
        state, self._inputs.state = self._inputs.state, None
        checkpoint, recorded = self._inputs.checkpoint, self._inputs.recorded_settings
        if (done := state["step"] if state else 0) > total:
            raise QtrainError(f"{self.output.folder} has made {done} updates already, more than the {total} asked for")
        if state and checkpoint:
            restore_state(self.strategy, self.adapted, state, checkpoint)
        if self.settings.resume:
            logger.info(f"Resuming from {checkpoint}." if state else "No checkpoint yet: starting from step 0.")

        self.warmup = (state or {}).get("warmup", self.settings.warmup_of(total))  # a longer run warms up no more
        self._eval_steps = self.settings.eval_steps or self.settings.keeps_best * math.ceil(total / _EVALUATIONS)
        self.output.open(recorded, done, bool(self.held_out) if done == total else self.evaluates_at(done))
        earlier = state.get("trackers", {}) if state else {}
        self._tracked = start_trackers(self.accelerator, recorded, self.output.folder, earlier)
        logger.info(f"Adapting {adapted_names(self.adapted)}.")
        kernels = "Triton kernels" if uses_triton(self.accelerator.device) else "PyTorch code"
        logger.info(
            f"Training {self._inputs.trained_size:,} parameters for {total} steps on {self._layout()}, with {kernels}."
        )
        return done

    def _layout(self) -> str:
        processes, device = self.accelerator.num_processes, self.accelerator.device
        if processes == 1 and not self.strategy.has_hooks:
            return str(device)
        split = f", rows split {self._split.size} ways in {self.settings.sp_codec}" if self._split else ""
        shared = (
            f", experts shared {self._experts.share.size} ways in {self.settings.ep_codec}" if self._experts else ""
        )
        return f"{processes} x {device.type} under {self.strategy.name}{split}{shared}"

    def update(self, step: Step) -> Update:
        budget = "a lower memory_gib than the plan's peak, or " if self._engine else ""
        with allocating(f"Pass {budget}gradient_checkpointing, or lower batch_size or max_length"):
            return train_step(self.strategy, step, self._inputs.teacher)

    def traffic(self) -> dict[str, int]:
        """What this rank's attention and experts have sent since the last call, and what their codecs spared."""
        if not (exchanges := self._exchanges.values()):
            return {}
        before = self._bytes_logged
        self._bytes_logged = sum(each.sent for each in exchanges), sum(each.saved for each in exchanges)
        return {"bytes_sent": self._bytes_logged[0] - before[0], "bytes_saved": self._bytes_logged[1] - before[1]}

    def log(self, done: int, **metrics: Any) -> None:
        self.output.log({"step": done, **metrics})
        self.accelerator.log({name: value for name, value in metrics.items() if value is not None}, step=done)

    def evaluates_at(self, done: int) -> bool:
        return bool(self.held_out and self._eval_steps) and done % self._eval_steps == 0

    def is_best(self, done: int) -> bool:
        return self.settings.keeps_best and self.output.evaluations.best_first[:1] == [done]

    def has_lost_patience(self) -> bool:
        return self.output.evaluations.since_best >= (self.settings.patience or math.inf)

    def evaluate(self, done: int) -> float:
        if (known := self.output.evaluations.losses.get(done)) is not None:
            return known
        loss = self._loss_on(self.held_out)
        self.log(done, eval_loss=loss)
        if not math.isfinite(loss):
            advice = AFTER_DIVERGENCE if done else "Check the model's weights, or pass dtype bfloat16 or float32"
            raise QtrainError(f"step {done}: the held-out loss is {loss}, so training stopped. {advice}")
        self.output.evaluations.losses[done] = loss
        return loss

    def require_working_adapter(self, done: int) -> None:
        """An update that diverges shows only in the next one's loss, and the last update has no next."""
        rows = self.batching.arrange(self.examples, self.order_seed)[0]
        if not math.isfinite(loss := self._loss_on([example for row in rows for example in row])):
            raise QtrainError(
                f"step {done}: after this last update the loss is {loss}, so nothing was published. {AFTER_DIVERGENCE}"
            )

    def _loss_on(self, examples: Sequence[Example]) -> float:
        total = self.accelerator.reduce(summed_loss(self.adapted, examples, self.batching), "mean")
        return total.item() * self.batching.world_size / sum(example.targets for example in examples)

    def report(self, moment: str, done: int, loss: float) -> None:
        """Print the held-out loss, and the answer to the first held-out prompt."""
        self.accelerator.print(f"{moment}: held-out loss {loss:.4f}", flush=True)
        example = self.held_out[0]
        prompt = example.ids[: example.trained.argmax()].tolist()
        length = min(self.settings.sample_tokens, max(self.batching.max_length, len(example.ids)) - len(prompt))
        in_step = self.strategy.shards_base or bool(self._experts)  # each token then needs every rank's weights
        if (self.accelerator.is_main_process or in_step) and len(prompt) > 1 and length:
            if done == 0:
                self.accelerator.print(f"  Prompt: {self.tokenizer.decode(prompt)!r}")
            with self.accelerator.autocast():
                text = answer(self.adapted, self.tokenizer, prompt, length, in_step=in_step)
            self.accelerator.print(f"  Answer: {text!r}", flush=True)

    @property
    def state_bytes(self) -> int:
        """The trained weights and AdamW's two moments, in float32."""
        return 12 * self._inputs.trained_size

    def save(self, done: int) -> None:
        self.output.hold(None)  # or the host would need room for two
        self.output.save(self.snapshot(done))

    def snapshot(self, done: int) -> Snapshot:
        """Its `fill` may run in another thread during a pass, so it must read none of the model's tensors."""
        weights, state = capture_state(
            self.strategy, self.adapted, done, self._inputs.data_fingerprint, self._peak_bytes(), self._inputs.packs
        )
        state |= {"teacher": self._inputs.teacher_fingerprint, "held_out": self._inputs.evaluated_on}
        state |= {"trackers": self._tracked, "warmup": self.warmup}

        def fill(checkpoint: Path) -> None:
            require_finite(weights, state)
            update_record(base := language_model_of(self.adapted), step=done)
            save_adapter(self.adapted, checkpoint, weights)
            (checkpoint / run_folder.CARD_FILE).unlink(missing_ok=True)  # PEFT's blank form
            fit_to_save(base.generation_config).save_pretrained(checkpoint)
            save_tokenizer(self.tokenizer, checkpoint)
            write_settings(checkpoint, self._inputs.recorded_settings)
            write_state(checkpoint, state)

        return Snapshot(done, fill)

    def _peak_bytes(self) -> int:
        device = self.accelerator.device
        own = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        return max(self._earlier_peak, *from_every_rank(own))

    def finish(self, done: int) -> None:
        loss = self.evaluate(done) if self.held_out else None  # first, since it refuses an adapter that diverged
        kept = self.output.publish_adapter(done)
        if loss is not None and kept == done:  # or the sample would not be the adapter's
            self.report("After training", done, loss)
        for name, exchange in self._exchanges.items():
            sent, saved = (tqdm.format_sizeof(count, "B") for count in (exchange.sent, exchange.saved))
            logger.info(f"This rank's {name} sent {sent}; the codec {exchange.codec} saved {saved}.")
        compute = self._engine.mix.mode if self._engine else "exact"
        facts = {
            "Examples": f"{len(self.examples):,}",
            "Adapted": adapted_names(self.adapted),
            "Trained parameters": f"{self._inputs.trained_size:,}",
            "Trained on": f"{self._layout()}, in {launch.choose_dtype(self.settings)} with {compute} matmuls",
        }
        base = language_model_of(self.adapted)
        source = at_revision(base.name_or_path, record_of(base).commit)
        settings = dataclasses.replace(self.settings, adapter=self._inputs.recorded_settings.adapter)
        make_card = partial(
            model_card,
            settings=settings,
            model=self.adapted,
            facts=facts,
            source=source,
            vocabulary=self._inputs.grown_to,
        )
        self.output.publish_summary(done, kept, self._peak_bytes(), self._inputs.prompt, make_card)
        if self.accelerator.is_main_process and (reason := why_not_vllm_lora(self.adapted)):
            logger.info(f"For vLLM: {reason}.")
        self.close()

    def close(self) -> None:
        if self._engine:
            self._engine.graphs.release()
        self.strategy.close()
        self.accelerator.end_training()
