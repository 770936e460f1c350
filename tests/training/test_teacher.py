"""Learning a teacher's distribution, against the whole KL divergence between two stock dense models."""

import shutil

import peft
import pytest
import torch

import qtrain
from qtrain import QtrainError
from qtrain.engine import autotune
from qtrain.engine.placement import hosted_layers
from qtrain.fused import head
from qtrain.ops import divergence
from qtrain.ops.divergence import Lesson
from qtrain.settings import TrainSettings
from qtrain.training import planning
from qtrain.training.teacher import Teacher
from support.cases import slow
from support.compare import relative_error
from support.graphs import graphs_on_the_cpu
from support.models import VOCABULARY, random_ids
from support.runs import adapter_of, assert_same_run, metrics, qtrain_command, sums, write_model, write_rows
from support.tokenizer import tiny_tokenizer
from support.watched import round_nothing, train_on_ranks
from support.wrappers import DECODERS

CPU = torch.device("cpu")
TEACHERS = {
    "dense": ("llama", {"gptq": False}),
    "quantized and larger": ("qwen3", {"hidden_size": 128, "num_hidden_layers": 3}),
    "capped": ("gemma2", DECODERS["gemma2"] | {"gptq": False, "final_logit_softcapping": 1.0}),
    "scaled, with a padded head": ("granite", DECODERS["granite"] | {"gptq": False, "vocab_size": VOCABULARY + 8}),
}


@pytest.fixture
def teacher(tmp_path, dense_twin):
    write_model(tmp_path / "teacher", gptq=False)
    return tmp_path / "teacher"


def divergences(model, teacher, row):
    tokenizer, question = tiny_tokenizer(), [{"role": "user", "content": row["question"]}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([prompt + tokenizer.encode(row["answer"] + "<|im_end|>")])
    own, taught = (each(ids).logits[0, len(prompt) - 1 : -1].double() for each in (model, teacher))
    wanted = taught.detach()[:, :VOCABULARY].softmax(-1)
    return (wanted * (wanted.log() - own.log_softmax(-1)[:, :VOCABULARY])).sum(-1)


def assert_follows_a_dense_loop(folder, dense, teacher, targets="all-linear"):
    torch.manual_seed(0)
    model = peft.get_peft_model(dense, peft.LoraConfig(r=4, lora_alpha=32, target_modules=targets))
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0), [], []
    for _ in range(3):
        (loss := torch.cat([divergences(model, teacher, row) for row in sums(10)]).mean()).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()

    assert list(metrics(folder).values()) == pytest.approx(losses, rel=1e-3)
    assert list(metrics(folder, "grad_norm").values()) == pytest.approx(norms, rel=1e-3)
    expected = peft.get_peft_model_state_dict(model)
    assert all(relative_error(tensor, expected[name]) < 0.01 for name, tensor in adapter_of(folder).items())


@pytest.mark.sampled
@pytest.mark.parametrize("name", TEACHERS)
def test_packed_and_replayed_rows_follow_a_dense_loop(name, train, dense_twin, tmp_path, monkeypatch):
    graphs_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(head, "_CPU_CHUNK_TOKENS", 50)
    monkeypatch.setattr(divergence, "_ROWS_IN_FLOAT32", 16)
    family, options = TEACHERS[name]
    teacher = write_model(tmp_path / "teacher", family, **options)
    teacher.set_attn_implementation("eager")
    folder = train("run", teacher=tmp_path / "teacher", batch_size=10, max_steps=3)
    assert_follows_a_dense_loop(folder, dense_twin, teacher)
    assert "| Teacher | `teacher`" in (folder / "README.md").read_text()


def test_an_adapted_head_that_is_wider_than_the_teachers(train, tmp_path):
    dense, teacher = write_model(tmp_path / "wide", vocab_size=VOCABULARY + 8), write_model(tmp_path / "teacher")
    settings = {"model": tmp_path / "wide", "teacher": tmp_path / "teacher", "target_modules": "v_proj,lm_head"}
    folder = train("run", **settings, packing=False, batch_size=4, grad_accum=3, max_steps=3)
    assert_follows_a_dense_loop(folder, dense, teacher, ["v_proj", "lm_head"])


def test_a_streamed_dense_teacher_gives_the_same_lesson(teacher):
    ids, settings = random_ids(), TrainSettings(teacher=str(teacher), teacher_backend="stream")
    streamed = Teacher(settings, "float32", CPU, 0)
    lesson = streamed.lesson({"input_ids": ids})
    assert len(hosted_layers(streamed.model)) == 7 * streamed.model.config.num_hidden_layers
    assert relative_error(lesson.head(lesson.hidden), qtrain.load(teacher, device=CPU)(ids).logits) < 1e-5


def test_the_plan_makes_room_for_the_teacher(teacher, train, monkeypatch):
    taken, plan = [], planning._plan_memory
    monkeypatch.setattr(planning, "_plan_memory", lambda *args: taken.append(args[-1]) or plan(*args))
    train("run", teacher=teacher, max_steps=1)
    assert taken[0] > sum(weight.nbytes for weight in qtrain.load(teacher, dtype="float32").parameters())


def test_auto_tries_the_teachers_loss(teacher, train, monkeypatch):
    calls, overwrite = [], Lesson.overwrite
    monkeypatch.setattr(autotune, "int8_speedup", lambda *_: 2.0)
    monkeypatch.setattr(Lesson, "overwrite", lambda *args: calls.append(args) or overwrite(*args))
    graphs_on_the_cpu(monkeypatch.setattr)
    train("run", teacher=teacher, compute="auto", batch_size=2, max_steps=1)
    assert len(calls) >= 3 and all(torch.equal(call[2], calls[0][2]) for call in calls)


def test_a_run_resumes_only_with_its_teacher(teacher, train, tmp_path, tolerance):
    whole, run = train("whole", teacher=teacher, max_steps=3), train("run", teacher=teacher, max_steps=1)
    write_model(tmp_path / "other", gptq=False)
    for other, had in [(tmp_path / "other", "another teacher"), ("null", "a teacher")]:
        with pytest.raises(SystemExit, match=f"the run had {had}"):
            train("run", "--resume", teacher=other, max_steps=3)
    train("plain", max_steps=1)
    with pytest.raises(SystemExit, match="the run had no teacher"):
        train("plain", "--resume", teacher=teacher, max_steps=3)

    qtrain_command("train", "--resume", output_dir=run, max_steps=2)
    qtrain_command("train", "--resume", output_dir=run, max_steps=3, teacher=shutil.move(teacher, tmp_path / "moved"))
    torch.testing.assert_close(adapter_of(run), adapter_of(whole), rtol=0, atol=tolerance)


def test_another_vocabulary_is_refused_before_anything_is_written(teacher, train, tmp_path):
    path = teacher / "tokenizer.json"
    path.write_text(path.read_text().replace("<|im_start|>", "<|user|>"))
    with pytest.raises(SystemExit, match=r"another vocabulary: token \d+ is '<\|user\|>' there"):
        train("run", teacher=teacher)
    assert not (tmp_path / "run").exists()


def test_a_back_end_needs_a_teacher():
    with pytest.raises(QtrainError, match="there is no teacher"):
        TrainSettings(teacher_backend="stream")


@pytest.mark.parametrize(
    ("config", "more"),
    [
        ("fsdp2", {"sequence_parallel": 2, "sp_codec": "none", "batch_size": 2}),
        slow("ddp", {"compute": "int8"}),
        slow("zero2", {}),
        slow("zero3", {"gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_two_ranks_learn_as_one(config, more, teacher, train, tmp_path):
    settings = {"model": tmp_path / "model", "data": write_rows(tmp_path / "nine.jsonl", sums(9)), "teacher": teacher}
    settings |= {"lora_rank": 4, "learning_rate": 1e-3, "max_length": 63, "max_steps": 3, "compute": "exact"}
    train_on_ranks(config, prelude=round_nothing, output_dir=tmp_path / "two", **settings | more)
    assert_same_run(tmp_path / "two", train("one", **settings, batch_size=2))
