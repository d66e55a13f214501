"""Trains a tiny reward model of every architecture that transformers has a sequence-classification class for.

Each job passes through the start-up check, takes two steps on the CPU, and has its export checked in stock
transformers. This prints how each architecture was trained, or why it was not.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from finetune_api.errors import JobError
from finetune_trainer.base.comparison import randomize
from finetune_trainer.checks.miniature import miniature
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import MASKED_LM
from support.architectures import MODEL_TYPES, SCALE, save_tiny_checkpoint
from support.pairs import as_row, random_pairs
from support.ranks import run_ranks
from support.runs import TinyJob

ENCODERS = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
SCORING_TYPES = sorted({*MODEL_TYPES, *ENCODERS} & {*modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES})
NEED_MORE_THAN_TOKENS = {"mra": "a CUDA kernel", "xmod": "a language"}
NO_ADAPTER = {
    "ibert": "it has no linear layer",
    "squeezebert": "it has no linear layer",
    "modernvbert": "PEFT takes a tower's `head` for the classifier's, which the export check finds before step 1",
    "flaubert": "the start-up check finds a wrong gradient",
    "xlm": "the start-up check finds a wrong gradient",
}


def save_base(model_type, folder):
    if model_type not in ENCODERS:
        save_tiny_checkpoint(model_type, folder)
        return
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    model = miniature(find_architecture(folder, MASKED_LM, trust_remote_code=False), SCALE).build("eager")
    randomize(model)
    model.save_pretrained(folder)


def outcome(model_type, folder, *, lora):
    """Returns the kind of result, and its details."""
    if model_type in NEED_MORE_THAN_TOKENS:
        return "not tried", f"It needs {NEED_MORE_THAN_TOKENS[model_type]}."
    try:
        run_ranks(1, save_base, model_type, folder / "base")
    except Exception as error:
        return "has no tiny model", repr(error)
    pairs = random_pairs([(12, 4, 7), (20, 9, 1), (9, 3, 14), (10, 2, 2)], vocabulary=64)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(as_row(pair)) + "\n" for pair in pairs))
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "pairs.jsonl"}, "output": {"uri": "out"}}
    spec["training"] = {"objective": "reward", "batchSize": 2, "learningRate": 1e-3}
    if lora:
        spec |= {"lora": {"rank": 4}, "output": {"uri": "out", "merged": True}}
    job = TinyJob.write(folder, "job", spec)
    try:
        runtime = job.train()[1].runtime
    except JobError as error:
        return ("refused" if error.reason.value == "ModelUnsupported" else "FAILED"), error.message
    except Exception as error:
        return "FAILED", repr(error)
    not_run = [check["notLoaded"] for check in job.record()["exportChecks"].values() if "loadedScore" not in check]
    if not_run:
        return "export not run", not_run[0]
    return "packed" if runtime.packing else "one at a time", " ".join(runtime.notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=SCORING_TYPES)
    parser.add_argument("--lora", action="store_true", help="train an adapter, and export it and merged/")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    by_kind = defaultdict(list)
    for model_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            kind, details = outcome(model_type, Path(folder), lora=arguments.lora)
        if kind == "FAILED" and arguments.lora and model_type in NO_ADAPTER:
            kind, details = "stops before step 1", NO_ADAPTER[model_type]
        by_kind[kind].append(model_type)
        print(f"{model_type}: {kind}. {details:.260}", flush=True)
    for kind, types in by_kind.items():
        print(f"{kind}, {len(types)}: {', '.join(types)}")
    sys.exit("FAILED" in by_kind)


if __name__ == "__main__":
    main()
