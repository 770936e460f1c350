"""Time the preparation of data, and take its memory, at some number of rows and at ten times as many.

    python recipes/benchmarks/data.py [--rows 10000] [--suffixes jsonl csv] [--model M]

Preparing is what a run does before its first step: reading, tokenising, taking the fingerprint, and shuffling and
packing one pass. Each size runs in a process of its own, on rows of random words. Each suffix prints one JSON line.
`added` memory is the peak less what the process held once it had imported everything and loaded the tokenizer.
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow
import pyarrow.parquet

from qtrain.data.batches import Batching
from qtrain.data.encoding import Encoder
from qtrain.data.examples import fingerprint
from qtrain.data.store import lengths_of
from qtrain.settings import STARTER_MODEL, DataSettings
from qtrain.training import inputs
from qtrain.training.tokenizer import load_tokenizer

SUFFIXES = ("jsonl", "json", "csv", "parquet", "txt")
WORDS = re.findall(r"\w+", __doc__)
MAX_LENGTH = 1024


def random_rows(count: int) -> Iterator[dict[str, str]]:
    generator = random.Random(0)
    for number in range(count):
        question, answer = (" ".join(generator.choices(WORDS, k=generator.randint(10, 90))) for _ in range(2))
        yield {"question": f"{number}: {question}?", "answer": f"{answer}."}


def write_rows(path: Path, count: int) -> None:
    rows = random_rows(count)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".json":
            json.dump(list(rows), file)
        elif path.suffix == ".jsonl":
            file.writelines(f"{json.dumps(row)}\n" for row in rows)
        elif path.suffix == ".csv":
            csv.writer(file).writerows([("question", "answer"), *(row.values() for row in rows)])
        else:
            file.writelines(f"{row['question']}\n{row['answer']}\n\n" for row in rows)


def resident_mib(field: str) -> float:
    """VmRSS is the present size and VmHWM the peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def prepare(model: str, path: Path) -> dict[str, float]:
    settings = DataSettings(model=model, data=str(path), max_length=MAX_LENGTH)
    encoder = Encoder(load_tokenizer(settings))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far, which would hide a lower one
    baseline, wall, cpu = resident_mib("VmRSS"), time.perf_counter(), time.process_time()

    examples = inputs.load_examples(settings, encoder)
    fingerprint(examples)
    Batching(MAX_LENGTH, packing=True).arrange(examples, seed=0)

    wall, cpu, peak = time.perf_counter() - wall, time.process_time() - cpu, resident_mib("VmHWM")
    tokens = int(lengths_of(examples).sum())
    return {"tokens": tokens, "wall_s": wall, "cpu_s": cpu, "peak_mib": peak, "added_mib": peak - baseline}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--suffixes", nargs="+", choices=SUFFIXES, default=SUFFIXES)
    parser.add_argument("--model", default=STARTER_MODEL, help="whose tokenizer and chat template to use")
    arguments = parser.parse_args()

    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for suffix in arguments.suffixes:
            path, counts, runs = Path(folder, f"rows.{suffix}"), (arguments.rows, 10 * arguments.rows), []
            for count in counts:
                write_rows(path, count)
                runs.append(fresh.submit(prepare, arguments.model, path).result())
            figures = {name: [round(run[name], 1) for run in runs] for name in runs[0]}
            ratios = {name: round(runs[1][name] / runs[0][name], 2) for name in ("wall_s", "cpu_s", "peak_mib")}
            print(json.dumps({"suffix": suffix, "rows": counts, **figures, "ratios": ratios}), flush=True)


if __name__ == "__main__":
    main()
