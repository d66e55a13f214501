"""Labelled texts that a tiny model learns within a few steps, and tiny jobs that classify them."""

import json
import random

from tokenizers import Tokenizer, processors

from support.classifiers import ENCODERS, save_base
from support.data import jsonl
from support.runs import TinyJob
from support.tokenizers import save_tiny_tokenizer

LETTERS = {"billing": "b", "<i>repair</i>": "r", "delivery": "d"}


def labelled_rows(count, seed=0, multi_label=False):
    """A text mostly repeats the letters of its labels. Some rows have random labels, so that no model is perfect."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        labels = chance.sample(list(LETTERS), chance.randint(0, 2) if multi_label else 1)
        letters = "".join(LETTERS[label] for label in labels) or "x"
        text = f"{seed}{number} " + "".join(chance.choices(letters, k=chance.randint(4, 12)))
        if number % 7 == 6:
            labels = [chance.choice(list(LETTERS))]
        rows.append({"text": text, "label": labels if multi_label else labels[0]})
    return rows


def add_special_tokens_around_texts(folder):
    """Makes the tokenizer write a token before and after each text, as those of encoders do."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [("<s>", 3), ("<|im_end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|im_end|>", special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))


def classifier_job(folder, family, rows, held_out, **sections):
    save_tiny_tokenizer(save_base(folder / "base", family), pad_token="<|endoftext|>")
    if family in ENCODERS:
        add_special_tokens_around_texts(folder / "base")
    (folder / "rows.jsonl").write_text(jsonl(rows))
    (folder / "held-out.jsonl").write_text(jsonl(held_out))
    spec = {
        "model": {"uri": "base"},
        "dataset": {"uri": "rows.jsonl", "evalUri": "held-out.jsonl"},
        "training": {"objective": "classification", "batchSize": 8, "learningRate": 3e-3},
    }
    return TinyJob.write(folder, "job", spec).variant("job", **sections)


def predictions(output):
    return [json.loads(line) for line in (output / "predictions.jsonl").read_text().splitlines()]
