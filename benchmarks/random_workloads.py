"""Workloads for a GPU that need no network: models with random weights, and rows of random tokens."""

import random
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM
from workloads import BATCH

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.published_models import config_of
from support.tokenizers import save_tiny_tokenizer

_TINY = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}


class RandomWorkload(NamedTuple):
    model: str
    lora: bool
    mean_length: int
    spread: int
    """A row's length differs from the mean by up to this many tokens."""
    overrides: dict | None = None


RANDOM_WORKLOADS = {
    "1b-full": RandomWorkload("Llama-3.2-1B", lora=False, mean_length=2048, spread=1024),
    "8b-lora": RandomWorkload("Llama-3.1-8B", lora=True, mean_length=4096, spread=0),
    "tiny-full": RandomWorkload("Llama-3.2-1B", lora=False, mean_length=64, spread=32, overrides=_TINY),
    "tiny-lora": RandomWorkload("Llama-3.1-8B", lora=True, mean_length=64, spread=0, overrides=_TINY),
}


def save_random_model(workload, folder):
    """Saves bf16 weights and a tokenizer, and returns the size of the vocabulary."""
    config = config_of(workload.model, **(workload.overrides or {}))
    torch.manual_seed(0)
    # A GPU draws 8 billion numbers in seconds.
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    save_tiny_tokenizer(folder)
    return config.vocab_size


def random_rows(workload, vocabulary, steps):
    """Every token is trained. Rows come in pairs around the mean length, so that all steps hold as many tokens."""
    generator = random.Random(0)
    rows = []
    for _ in range(steps * BATCH // 2):
        offset = generator.randint(0, workload.spread)
        for length in (workload.mean_length - offset, workload.mean_length + offset):
            ids = generator.choices(range(vocabulary), k=length)
            rows.append({"input_ids": ids, "labels": [-100, *ids[1:]]})
    return rows
