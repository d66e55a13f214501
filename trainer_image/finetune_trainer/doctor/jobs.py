"""Random Llama models and random rows, written as the files of ordinary jobs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from finetune_api.assignment import Assignment
from finetune_api.spec.job import FineTuneJobSpec

COMPARED_STEPS = 4
SPEED_STEPS = 5

_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
_LIKE_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_LIKE_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
_SMALL_LENGTHS = (2, 131, 17, 64, 40, 5, 90, 33)


def write_small_jobs(folder: Path) -> tuple[Assignment, Assignment]:
    """Writes a full fine-tuning job and a LoRA job.

    Every step uses the same rows, so that the loss falls far enough to compare.
    """
    _write_inputs(folder, _SMALL | {"num_hidden_layers": 2, "vocab_size": 512}, _SMALL_LENGTHS)
    training = {
        "maxSteps": COMPARED_STEPS,
        "batchSize": len(_SMALL_LENGTHS),
        "learningRate": 1e-3,
        "schedule": "constant",
        "warmupRatio": 0,
    }
    return _job(folder, "full", training=training), _job(folder, "lora", training=training, lora={})


def write_speed_job(folder: Path, ranks: int, *, on_gpu: bool) -> Assignment:
    """Writes a LoRA job on four blocks of a real model's width, with enough tokens to keep every rank busy."""
    if on_gpu:
        shape, lengths = _LIKE_8B | {"vocab_size": 32_000}, (4096,) * 4 * ranks
    else:
        shape, lengths = _LIKE_135M | {"vocab_size": 8192}, (256,) * 2 * ranks
    _write_inputs(folder, shape | {"num_hidden_layers": 4}, lengths)
    return _job(folder, "speed", training={"maxSteps": SPEED_STEPS, "batchSize": len(lengths)}, lora={})


def _write_inputs(folder: Path, shape: dict[str, int], lengths: tuple[int, ...]) -> None:
    config = LlamaConfig(**shape, max_position_embeddings=4096, tie_word_embeddings=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    random = np.random.RandomState(0)
    rows = ({"input_ids": random.randint(config.vocab_size, size=length).tolist()} for length in lengths)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _job(folder: Path, name: str, **sections: Any) -> Assignment:
    paths = {"model": folder / "model", "dataset": folder / "rows.jsonl", "output": folder / name}
    spec = {section: {"uri": str(path)} for section, path in paths.items()} | sections
    return Assignment(name=name, spec=FineTuneJobSpec.model_validate(spec))
