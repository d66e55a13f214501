"""Compare expert parallelism with stock transformers, on the loss and every gradient, in fp32 on CPU ranks.

`layouts` trains four mixtures in every layout of two and four ranks: in full, with LoRA on the experts, and with LoRA
beside frozen experts. `architectures` trains every mixture of transformers on two ranks, after its start-up check, and
fails if the planner would allow a model that the trainer refuses.
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import architectures
import torch
import transformers

from finetune_api.errors import JobError
from finetune_api.facts import UNDIVIDED_MIXTURES
from finetune_trainer.model.expert_parallel import divisible_experts
from finetune_trainer.model.experts import has_experts
from finetune_trainer.model.loading import kept_in_fp32
from support.architectures import MODEL_TYPES, class_of, load_text_path, save_default_config
from support.engines import Case
from support.mixtures import MIXTURES, ON_ATTENTION, ON_EXPERTS, Mixture, train_mixtures
from support.ranks import run_ranks
from support.stock import differences

METHODS = {"full": None, "LoRA on experts": ON_EXPERTS, "frozen experts": ON_ATTENTION}
DEGREES = [(2, 2), (4, 2), (4, 4)]
"""The ranks, and the expert-parallel degree."""


def layouts(families):
    for family, (ranks, degree) in product(families or MIXTURES, DEGREES):
        runs = list(product((1, 2), METHODS))
        plan = {"expertParallel": degree}
        mixtures = [
            Mixture(family, plan | {"contextParallel": context, "activationCheckpointing": n % 2 > 0}, METHODS[method])
            for n, (context, method) in enumerate(runs)
        ]
        with tempfile.TemporaryDirectory() as folder:
            records = train_mixtures(Path(folder), ranks, mixtures, step_check=False)
        for (_, method), mixture, record in zip(runs, mixtures, records, strict=True):
            wrong = mixture.differences(record)
            yield f"{family}, {method}, {ranks} ranks, {mixture.plan}", "wrong" if wrong else "matches", wrong


def every_architecture(model_types):
    for model_type in model_types or MODEL_TYPES:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            try:
                if "expert" not in str(save_default_config(model_type, folder).to_dict()):
                    continue
                (reference,) = run_ranks(1, architectures.build, model_type, folder)
            except Exception as error:
                yield model_type, "not built", architectures.summary(error)
                continue
            class_of(folder)  # Imported once, before the ranks are forked.
            yield model_type, *judge(model_type, folder, reference)


def judge(model_type, folder, reference):
    def divides():
        model = load_text_path(folder, dtype=torch.float16)  # fp16 keeps the most weights in fp32.
        return has_experts(model), bool(divisible_experts(model, {own for own, _ in kept_in_fp32(model, model.dtype)}))

    ((is_mixture, is_divisible),) = run_ranks(1, divides)
    if not is_divisible and model_type in UNDIVIDED_MIXTURES:
        return "refused", ""
    if not is_divisible:
        return ("wrong", "the planner allows it") if is_mixture else ("dense", "")
    try:
        plan = {"expertParallel": 2, "microBatchTokens": 128}
        record = Case(folder, architectures.ROWS, plan=plan, may_be_unchecked=True).train(2)
    except JobError as error:
        return architectures.refusal(error)
    except Exception as error:
        return "crashed", architectures.summary(error)
    wrong = differences(record.result(), reference)
    return "wrong" if wrong else "matches", wrong[:1] + record.runtime.notes


SWEEPS = {"layouts": layouts, "architectures": every_architecture}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--model-types", nargs="+")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    logging.getLogger("finetune_trainer").setLevel(logging.ERROR)
    counts = Counter()
    for sweep in options.sweeps:
        for name, verdict, remark in SWEEPS[sweep](options.model_types):
            print(name, verdict, remark or "", sep="\t", flush=True)
            counts[verdict] += 1
    print(dict(counts))
    sys.exit(any(counts[failure] for failure in architectures.FAILURES))


if __name__ == "__main__":
    main()
