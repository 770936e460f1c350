"""SIGKILL at seeded moments of one run. `QTRAIN_KILLS=20 pytest tests/training/test_kills.py -s` makes twenty."""

import itertools
import json
import os
import random
import signal
import sys
from collections import Counter

from qtrain.training.run import Run
from support.ranks import run_alone
from support.runs import adapter_bytes, metrics, names_in, qtrain_command, sums, write_rows

KILLS, SEED = int(os.environ.get("QTRAIN_KILLS", 3)), int(os.environ.get("QTRAIN_KILLS_SEED", 0))
EPOCHS = max(3, KILLS // 3)
STEPS, SAVE_STEPS = 4 * EPOCHS, 2

# Kills are dealt to these methods of `Run` in turn. Drawn by the clock, few would land in a write.
DEAL = ("__init__", "save", "finish", "save", "update", "begin", "save", "log")


def train_until(moment, flags, settings):
    """A moment is a method, its step, and how many calls and returns of the trainer's code it lasts."""
    counts, step = Counter(), 0

    def watch(name, method):
        def watched(*arguments, **options):
            nonlocal step
            step += name == "update"
            key, outer = (name, step if name in ("update", "log", "save") else 0), sys.getprofile()

            def count(frame, event, _):
                if frame.f_globals.get("__name__", "").startswith(("qtrain.training", "qtrain.durable", "shutil")):
                    counts[key] += 1
                    if (*key, counts[key]) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

            sys.setprofile(count)
            result = method(*arguments, **options)
            sys.setprofile(outer)
            if moment and key == moment[:2]:  # it had less to do than in the unbroken run
                os.kill(os.getpid(), signal.SIGKILL)
            step = result if name == "begin" else step
            return result

        return watched

    for name in set(DEAL):
        setattr(Run, name, watch(name, getattr(Run, name)))
    qtrain_command("train", *flags, **settings)
    print(json.dumps(list(counts.items())))


def draw_moments(counts, rng):
    """In an order in which a run that resumes after each will reach the next."""
    names = list(itertools.islice(itertools.cycle(DEAL), KILLS))
    moments = []
    for order, name in enumerate(("update", "log", "save")):
        steps = rng.sample([step for each, step in counts if each == name], names.count(name))
        moments += [((step, order), name, step) for step in steps]
    moments += [((STEPS + 1, 0), name, 0) for name in names if name == "finish"]
    starts = [name for name in names if name in ("__init__", "begin")]  # the first of each meets no folder
    moments += [((rng.randint(1, STEPS + 1) * (number > 1), -1), name, 0) for number, name in enumerate(starts)]
    return [(name, step, rng.randint(1, counts[name, step])) for _, name, step in sorted(moments)]


def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(dense_twin, tmp_path):
    settings = {"model": tmp_path / "model", "data": write_rows(tmp_path / "data.jsonl", sums(8)), "epochs": EPOCHS}
    settings |= {"eval_data": write_rows(tmp_path / "held.jsonl", sums(2)), "eval_steps": 4, "sample_tokens": 2}
    settings |= {"packing": False, "batch_size": 2, "lora_dropout": 0.2, "shuffle": True, "schedule": "cosine"}
    settings |= {"learning_rate": 0.01, "save_steps": SAVE_STEPS}
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    status, printed = run_alone(train_until, None, [], settings | {"output_dir": unbroken})
    assert status == 0, printed
    counts = {tuple(key): count for key, count in json.loads(printed.splitlines()[-1])}

    moments = draw_moments(counts, random.Random(SEED))
    assert len(moments) == KILLS
    for number, moment in enumerate([*moments, None]):
        status, printed = run_alone(train_until, moment, ["--resume"] * (number > 0), settings | {"output_dir": broken})
        assert status == (-signal.SIGKILL if moment else 0), (moment, printed)
        print(moment, "left", names_in(broken, "checkpoint-*"), names_in(broken, "[!c]*.partial"))

    assert adapter_bytes(broken) == adapter_bytes(unbroken)
    assert names_in(broken) == names_in(unbroken)
    assert list(metrics(broken, "tokens")) == list(range(1, STEPS + 1))
    for key in ("loss", "eval_loss"):
        assert metrics(broken, key) == metrics(unbroken, key)
    assert len({len((run / "metrics.jsonl").read_bytes().splitlines()) for run in (broken, unbroken)}) == 1
