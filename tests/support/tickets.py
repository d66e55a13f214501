"""Requests to a bank, each with its category."""

import csv
import io
import os
from itertools import product
from pathlib import Path

# These rows are model-written, with the columns and two of the labels of BANKING77.
REQUESTS = {"card_arrival": "when will my card arrive", "exchange_rate": "what rate do I get for euros"}
OPENINGS = ("", "Hi, ", "Hello, ", "Please, ", "Tell me, ", "Sorry, ", "So, ", "Well, ")
ENDINGS = ("?", " today?", " now?", " then?", "??")


def tickets():
    """Returns (text, category) pairs. FINETUNE_E2E_BANKING77 may name a CSV file of that dataset to take them from."""
    if file := os.environ.get("FINETUNE_E2E_BANKING77"):
        with Path(file).open(newline="", encoding="utf-8") as lines:
            return [(row["text"], row["category"]) for row in csv.DictReader(lines)]
    return [(start + text + end, label) for (label, text), start, end in product(REQUESTS.items(), OPENINGS, ENDINGS)]


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([("text", "category"), *rows])
    return text.getvalue()
