"""What a run starts from, read and checked: its settings, its examples, its adapted model and any checkpoint."""

import dataclasses
import itertools
import logging
from pathlib import Path

from accelerate.utils import set_seed
from peft import PeftModel
from transformers import PreTrainedModel

from qtrain.checkpoints.record import record_of, update_record
from qtrain.data.encoding import Encoder
from qtrain.data.examples import are_in_template, fingerprint
from qtrain.data.store import lengths_of
from qtrain.distributed.agreement import require_same
from qtrain.engine.engine import packs, require_next_token_loss
from qtrain.engine.optimize import optimize
from qtrain.engine.placement import keeps_any_on_host
from qtrain.errors import QtrainError
from qtrain.model_parts import language_model_of
from qtrain.settings import TrainSettings
from qtrain.settings.data import each_of
from qtrain.training import inputs, kv_codebooks, launch
from qtrain.training.adapter_files import read_adapter, restore_adapter
from qtrain.training.adapters import add_adapters, add_adapters_of, untrained_tokens
from qtrain.training.continued import continue_adapter, tokens_trained_by, with_shape_of
from qtrain.training.expert_adapters import choose_experts
from qtrain.training.inference import stop_tokens
from qtrain.training.new_tokens import add_tokens, give_rows, require_room_for_tokens
from qtrain.training.origins import PATH_SETTINGS, Origin, as_resumed, as_typed, current_folder_from
from qtrain.training.output.run_folder import last_checkpoint
from qtrain.training.output.settings_file import check_same_run
from qtrain.training.output.state import check_state, check_teacher, could_pack, read_state
from qtrain.training.sample_prompt import sample_prompt
from qtrain.training.strategies.base import Strategy
from qtrain.training.teacher import Teacher, require_fused_loss
from qtrain.training.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

# Machines may differ in these. The data is compared by its tokens.
_LOCAL_SETTINGS = {*PATH_SETTINGS, "template_date", "output_dir", "memory_gib"}


class RunInputs:
    """Building it writes nothing, and waits for no other rank."""

    def __init__(self, typed: TrainSettings, folder: Path, strategy: Strategy, room: float) -> None:
        """`room` is the memory that every rank has, in bytes."""
        self._strategy = strategy
        self.checkpoint = checkpoint = last_checkpoint(folder) if typed.resume else None
        self.state = read_state(checkpoint) if checkpoint else None
        self._resumed = origin = Origin.of(str(checkpoint)) if checkpoint else None
        if origin:  # which has no more need of any adapter that the run began with
            settings = inputs.resolve(dataclasses.replace(as_resumed(typed, origin), adapter=None))
            self.settings = settings = with_shape_of(origin, settings) if origin.run.get("adapter") else settings
            _require_same_run(origin, settings)
        else:
            self.settings = settings = inputs.resolve(typed)
        self._earlier = Origin.of(settings.adapter) if settings.adapter else None
        if self._earlier:
            self.settings = settings = with_shape_of(self._earlier, settings)
            logger.info(f"Going on from {settings.adapter}, at its rank of {settings.lora_rank}.")
        # A run's files get uploaded, so they hold no more of a path than the user typed.
        paths = {name: path for name in PATH_SETTINGS if (path := getattr(typed, name))}
        if origin:
            paths["adapter"] = origin.run.get("adapter")
        self.recorded_settings = dataclasses.replace(settings, **paths)

        self.tokenizer = load_tokenizer(settings, checkpoint)
        self._spellings = {} if checkpoint else add_tokens(self.tokenizer, each_of(settings.new_tokens))
        encoder = Encoder(self.tokenizer, settings.template_date)
        self.examples, self.held_out = inputs.load_for_training(settings, encoder)
        self.data_fingerprint = fingerprint(self.examples)
        self.held_out_fingerprint = fingerprint(self.held_out)
        self.evaluated_on = self.held_out_fingerprint  # all through the run
        self.examples.has_chats = self.examples.has_chats or are_in_template(self.examples, encoder)
        self.prompt = sample_prompt(itertools.chain(self.held_out, self.examples), encoder, self.examples.has_chats)

        started_in = origin.record.started_in if origin and origin.record else current_folder_from(folder)
        size = (base := self._load_base(started_in)).config.get_text_config().vocab_size
        self.adapted = optimize(self._adapt(base, room), settings.compute)
        self.grown_to = now if (now := base.config.get_text_config().vocab_size) > size else None
        require_next_token_loss(self.adapted)
        if settings.kv_bits:
            kv_codebooks.check_run(self.adapted, self.examples, settings)
        trained = [weight for weight in self.adapted.parameters() if weight.requires_grad]
        self.trained_size = sum(weight.numel() for weight in trained)
        self.teacher = self._load_teacher(room) if settings.teacher else None
        self.teacher_fingerprint = self.teacher.fingerprint if self.teacher else None
        self.packs = packs(self.adapted) and (not self.teacher or packs(self.teacher.model))
        if checkpoint and self.state:
            check_teacher(self.state, checkpoint, self.teacher_fingerprint)
            if self.state.get("held_out") not in (None, self.held_out_fingerprint):
                self.evaluated_on = "several"
            if settings.keeps_best and self.evaluated_on == "several":
                raise QtrainError(
                    f"cannot resume {checkpoint} and keep the best adapter: the held-out data is not what it was, so "
                    "the earlier losses do not compare. Start a new run with --adapter"
                )
            data = None if settings.allow_other_data else self.data_fingerprint
            check_state(self.state, checkpoint, data, strategy.accelerator.num_processes, trained)
            if settings.packing and could_pack(self.state) and not self.packs:
                raise QtrainError(
                    f"cannot resume {checkpoint}: its rows were packed, and this release of transformers would let "
                    "their examples see each other. Install the release that began the run"
                )
            self.packs = could_pack(self.state)  # or the batches would not be those that the run was making
            restore_adapter(self.adapted, checkpoint)  # while the model is still whole

    def require_same_on_every_rank(self) -> None:
        last = {"the last checkpoint": self.checkpoint and self.checkpoint.name}
        require_same(last, advice="; to resume, every machine needs the run's folder")
        facts = {name: value for name, value in vars(self.settings).items() if name not in _LOCAL_SETTINGS}
        facts["dtype"] = launch.choose_dtype(self.settings)
        facts["the kind of launch"] = self._strategy.name
        facts["the number of parameters"] = sum(parameter.numel() for parameter in self.adapted.parameters())
        facts["the fingerprint of data"] = self.data_fingerprint
        facts["the fingerprint of model"] = record_of(language_model_of(self.adapted)).base.weights
        facts["the fingerprint of teacher"] = self.teacher_fingerprint
        facts["the fingerprint of eval_data"] = self.held_out_fingerprint
        require_same(facts)

    def _load_base(self, started_in: str | None) -> PreTrainedModel:
        """With the name, the stop tokens and the record that its adapter is to have."""
        settings, typed = self.settings, str(self.recorded_settings.model)
        on_host = keeps_any_on_host(backend=settings.backend) or self._strategy.shards_base
        dtype, device = launch.choose_dtype(settings), self._strategy.accelerator.device
        base = inputs.load_base(settings, dtype, device, on_host, settings.expert_parallel)
        base.name_or_path = base.config.name_or_path = as_typed(base.name_or_path, typed)
        records = [each.record for each in (self._earlier, self._resumed) if each and each.record]
        earlier_stops = [token for each in records for token in each.stop_tokens]
        base.generation_config.eos_token_id = list(dict.fromkeys(stop_tokens(base, self.tokenizer) + earlier_stops))
        layout = "chat" if self.examples.has_chats or any(each.layout == "chat" for each in records) else "raw"
        resumed = self._resumed.record if self._resumed else None  # rows that are held out only now were trained on
        held_out = resumed.held_out if resumed else self.held_out.choice
        update_record(base, max_length=settings.max_length, layout=layout, held_out=held_out, started_in=started_in)
        return base

    def _load_teacher(self, room: float) -> Teacher:
        require_fused_loss(self.adapted, "the model")
        teacher = Teacher(self.settings, launch.choose_dtype(self.settings), self._strategy.accelerator.device, room)
        teacher.require_to_read(self.tokenizer, int(lengths_of(self.examples).max()))
        return teacher

    def _adapt(self, base: PreTrainedModel, room: float) -> PeftModel:
        set_seed(self.settings.seed)
        if self.checkpoint:
            return add_adapters_of(self.checkpoint, base)
        if self._earlier:
            read_adapter(self._earlier.adapter, base)  # for the rows of its own new tokens
        if self._spellings:
            require_room_for_tokens(base, self.settings)
            give_rows(base, self._spellings)
        known = {*self._spellings, *(tokens_trained_by(self._earlier) if self._earlier else ())}
        tokens = sorted({*untrained_tokens(base, self.tokenizer, self.examples, but=known), *self._spellings})
        if self._earlier:
            return continue_adapter(self._earlier.adapter, base, self.settings, tokens, list(self._spellings))
        choice = choose_experts(base, self.settings, self._strategy, room)
        self.settings.adapt_experts = self.recorded_settings.adapt_experts = choice
        return add_adapters(base, self.settings, tokens)


def _require_same_run(origin: Origin, settings: TrainSettings) -> None:
    check_same_run(Path(origin.adapter), settings)
    if differences := origin.base_differences(inputs.checkpoint_of(settings)):
        raise QtrainError(f"cannot resume {origin.adapter}: {settings.model} is not its base: {differences}")
