"""Generate with every architecture that trains, at a tiny size, and compare the greedy answers with stock's.

The sampler runs on the model as a job holds it, in fp32, on prompts of unequal length that outgrow its windows. Stock's
answer to each prompt comes from a plain forward pass for every token, which needs neither a cache nor padding.
"""

import argparse
import collections
import logging
import sys
import tempfile
from pathlib import Path

# This import also sets the environment, which must happen before torch loads, and puts the tests' helpers on the path.
from architectures import refuse_by_type, summary, without_step_check  # isort: skip

import torch
import transformers

from finetune_api.errors import JobError
from finetune_trainer.base.mesh import Axis
from finetune_trainer.generation.mode_check import find_decoding_mode
from finetune_trainer.generation.requests import Request, prompt_document
from finetune_trainer.generation.sampler import GREEDY, Sampler
from finetune_trainer.generation.training_model import generate_with_trained_weights
from finetune_trainer.model.forward import logits_of
from support.architectures import MODEL_TYPES, class_of, load_text_path, save_tiny_checkpoint
from support.engines import Case
from support.ranks import run_ranks
from support.stock import random_rows

ROWS = [([7, 8, *ids], [7, 8, *labels]) for ids, labels in random_rows([2, 44, 27, 27], vocabulary=64)]
"""They have a common prefix, and differ enough in length to be prefilled apart."""
NEW_TOKENS = (8, 5, 8, 3)
BATCH_TOKENS = 1024


@torch.no_grad()
def stock_answers(folder, model_type):
    save_tiny_checkpoint(model_type, folder)
    model, answers = load_text_path(folder).eval(), []
    for (prompt, _), count in zip(ROWS, NEW_TOKENS, strict=True):
        tokens = torch.tensor(prompt)
        for _ in range(count):
            tokens = torch.cat([tokens, logits_of(model, tokens[None])[-1:].argmax(dim=1)])
        answers.append(tokens[len(prompt) :].tolist())
    return answers


def own_answers(folder):
    plan = {"sampling": {"batchTokens": BATCH_TOKENS, "keepGathered": True}}
    with without_step_check():
        engine = Case(folder, ROWS, plan=plan, may_be_unchecked=True).engine()
    build = engine.build
    mode, notes = find_decoding_mode(engine.miniature, build.settings.attention, Axis())
    sampler = Sampler(build.hf_model, mode, (), BATCH_TOKENS)
    requests = [Request(prompt_document(prompt), count) for (prompt, _), count in zip(ROWS, NEW_TOKENS, strict=True)]
    results = generate_with_trained_weights(build, mode.attention, Axis(), lambda: sampler.sample(requests, GREEDY))
    way = "padded batches" if mode.pads else "batches of equal length" if mode.caches else "no cache"
    return [answer.ids for (answer,) in results], "joined caches" if mode.joins else way, " ".join(notes)


def judge(model_type):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "base")
        try:
            refuse_by_type(model_type, Path(name))
            (expected,) = run_ranks(1, stock_answers, folder, model_type)
        except JobError as error:
            return "refused", error.message
        except Exception as error:
            return "unbuildable", summary(error)
        class_of(folder)  # Imported once, before the rank is forked.
        try:
            ((answers, way, remark),) = run_ranks(1, own_answers, folder)
        except JobError as error:
            return "refused", error.message
        except Exception as error:
            return "crashed", summary(error)
    return (way, remark) if answers == expected else ("wrong", f"{way}: {answers}, not {expected}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    transformers.logging.set_verbosity_error()
    logging.getLogger("finetune_trainer").setLevel(logging.ERROR)
    counts = collections.Counter()
    for model_type in parser.parse_args().model_types:
        verdict, remark = judge(model_type)
        counts[verdict] += 1
        print(model_type, verdict, remark, sep="\t", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    main()
