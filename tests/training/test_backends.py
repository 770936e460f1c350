"""The commands' --backend and --prefill."""

import pytest

from qtrain.layers.prefetch import WeightPrefetcher
from support.runs import metrics, qtrain_command, sums, write_rows
from support.trainer import with_two_layers
from support.watched import train_on_ranks


@pytest.fixture
def streamed_layers(monkeypatch):
    seen, copies_of = set(), WeightPrefetcher.copies_of
    monkeypatch.setattr(
        WeightPrefetcher, "copies_of", lambda prefetcher, index: seen.add(index) or copies_of(prefetcher, index)
    )
    return seen


@with_two_layers
def test_a_streamed_run_makes_the_same_updates_and_may_resume_without(train, streamed_layers, tolerance):
    expected = metrics(train("resident", max_steps=4))
    assert not streamed_layers
    train("streamed", "--gradient_checkpointing", max_steps=2, backend="stream")
    assert streamed_layers == {0, 1}
    resumed = train("streamed", "--resume", max_steps=4, backend="auto")
    assert metrics(resumed) == pytest.approx(expected, rel=max(tolerance, 1e-5))


def test_generate_gives_one_answer_on_any_back_end(train, streamed_layers, capsys):
    folder, answers = train("run", max_steps=2), set()
    for options in [{}, {"backend": "mlp=torch,decode"}, {"backend": "cpu", "prefill": "stream"}]:
        capsys.readouterr()
        qtrain_command("generate", adapter=folder, prompt="1 + 1?", max_new_tokens=8, dtype="float32", **options)
        answers.add(capsys.readouterr().out)
        assert bool(streamed_layers) == ("prefill" in options)
    assert len(answers) == 1 and answers.pop().strip()


@with_two_layers
def test_eval_streams(dense_twin, streamed_layers, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", sums(3))
    for backend in ("auto", "stream"):
        qtrain_command("eval", model=tmp_path / "model", data=data, backend=backend)
    resident, streamed = capsys.readouterr().out.splitlines()
    assert resident == streamed and streamed_layers == {0, 1}


@pytest.mark.parametrize(("backend", "message"), [("marlin", "backend is 'marlin'"), ("fp8", "fp8 needs FP8")])
def test_a_back_end_that_cannot_serve_stops_the_run_before_it_writes(backend, message, train, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("run", backend=backend)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def settings(tmp_path, dense_twin):
    files = {"model": tmp_path / "model", "data": write_rows(tmp_path / "eight.jsonl", sums(8))}
    return files | {"max_steps": 3, "max_length": 128, "packing": False, "dtype": "float32", "compute": "exact"}


def test_sharding_refuses_weights_on_the_host(settings, tmp_path):
    failures = train_on_ranks("fsdp2", may_fail=True, **settings, backend="stream", output_dir=tmp_path / "two")
    assert all("FSDP2 keeps the weights on the devices" in str(failure) for failure in failures)


@pytest.mark.gpu
def test_ddp_leaves_streamed_weights_on_the_host(settings, train, tmp_path):
    settings |= {"lora_rank": 4, "learning_rate": 1e-3}
    seen = train_on_ranks("ddp", gpu=True, **settings, backend="stream", output_dir=tmp_path / "two")
    assert [(each.wrapper, each.loaded_on) for each in seen] == [("DistributedDataParallel", "cpu")] * 2
    assert metrics(tmp_path / "two") == pytest.approx(metrics(train("one", **settings, batch_size=2)), rel=1e-3)
