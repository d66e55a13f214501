"""Time and memory of preparing chat rows, against TRL's SFTTrainer on the same file."""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "the order was shipped on Monday and should arrive within three working days if your invoice shows a different "
    "address please reply with account number so we can correct it refunds take about one week after returned parcel "
    "reaches our warehouse password reset links expire in 30 minutes thanks for waiting while I check subscription"
)
WORDS = TEXT.split()

Counts = tuple[int, int]
"""Tokens, and trained tokens."""


def write_chats(path: Path, rows: int) -> None:
    """Three in four chats have one exchange, and the rest have two."""
    rng = random.Random(0)

    def turn(role: str, fewest: int, most: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=rng.randint(fewest, most))) + "."}

    with path.open("w") as file:
        for _ in range(rows):
            exchanges = [(turn("user", 8, 32), turn("assistant", 16, 64)) for _ in range(rng.choice((1, 1, 1, 2)))]
            print(json.dumps({"messages": [message for pair in exchanges for message in pair]}), file=file)


def ours(data: Path, scratch: Path) -> Callable[[], Counts]:
    from transformers import AutoTokenizer

    from finetune_api.assignment import Assignment
    from finetune_trainer.preparation.prepare import prepare

    spec = {"model": {"uri": f"hf://{MODEL}"}, "dataset": {"uri": str(data)}, "output": {"uri": str(scratch)}}
    assignment = Assignment.model_validate({"name": "benchmark", "spec": spec})
    # This finishes transformers' imports, as loading the model does on TRL's side.
    AutoTokenizer.from_pretrained(MODEL)

    def run() -> Counts:
        facts = prepare(assignment).data
        return facts.tokens, facts.trained_tokens

    return run


def trl(processes: int | None, data: Path, scratch: Path) -> Callable[[], Counts]:
    import datasets
    import pyarrow.compute as pc
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    settings = SFTConfig(
        str(scratch), max_length=4096, assistant_only_loss=True, dataset_num_proc=processes, use_cpu=True, bf16=False
    )

    def run() -> Counts:
        rows = datasets.Dataset.from_json(str(data), cache_dir=str(scratch))
        trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        labels = pc.list_flatten(trainer.train_dataset.data.column("labels"))
        return len(labels), pc.sum(pc.not_equal(labels, -100)).as_py()

    return run


def timed(set_up: Callable[[Path, Path], Callable[[], Counts]], data: Path, parent: Connection) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = set_up(data, Path(scratch))
        parent.send(tree_memory(psutil.Process()))
        start = time.perf_counter()
        counts = run()
        parent.send((time.perf_counter() - start, *counts))


def tree_memory(process: psutil.Process) -> int:
    """Proportional set size, so that pages which forked workers share count once."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        try:
            total += member.memory_full_info().pss
        except psutil.NoSuchProcess:
            continue
    return total


def measure(name: str, set_up: Callable[[Path, Path], Callable[[], Counts]], data: Path, rows: int) -> None:
    """In a fresh process, from after its imports."""
    context = multiprocessing.get_context("spawn")
    results, child_end = context.Pipe(duplex=False)
    child = context.Process(target=timed, args=(set_up, data, child_end))
    child.start()
    child_end.close()
    peak = imports = results.recv()
    while not results.poll(0.5):
        peak = max(peak, tree_memory(psutil.Process(child.pid)))
    seconds, tokens, trained = results.recv()
    child.join()
    cells = (f"{rows:,}", f"{seconds:.1f}", f"{rows / seconds:,.0f}", f"{(peak - imports) / 1e6:.0f}")
    print(f"| {name} | {' | '.join(cells)} | {tokens:,} | {trained:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[50_000, 1_000_000])
    parser.add_argument("--trl-rows", type=int, default=50_000, help="0 leaves TRL out")
    options = parser.parse_args()
    runs = [("finetune", ours, rows) for rows in options.rows]
    if options.trl_rows and find_spec("trl"):
        cores = len(os.sched_getaffinity(0))
        runs += [(f"TRL, dataset_num_proc={n}", partial(trl, n), options.trl_rows) for n in (None, cores)]
    elif options.trl_rows:
        print("TRL is not installed, so there is no comparison: pip install trl\n")
    print("| Tool | Rows | Seconds | Rows/s | Peak MB above imports | Tokens | Trained |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, set_up, rows in runs:
            if not (data := Path(folder, f"{rows}.jsonl")).exists():
                write_chats(data, rows)
            measure(name, set_up, data, rows)


if __name__ == "__main__":
    main()
