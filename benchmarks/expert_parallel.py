"""Compare expert parallelism with stock transformers, on the loss and every gradient, in fp32 on CPU ranks.

`layouts` trains four mixtures in every layout of two and four ranks: in full, with LoRA on the experts, and with LoRA
beside frozen experts. `architectures` trains every mixture of transformers on two ranks, after its start-up check, and
fails if the planner would allow a model that the trainer refuses. `jobs` runs whole jobs of the other kinds, with
experts over two ranks and on one rank, and compares their metrics and exports.
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path

import architectures
import torch
import transformers
from safetensors.torch import load_file

from finetune_api.errors import JobError
from finetune_api.facts import UNDIVIDED_MIXTURES
from finetune_trainer.model.expert_parallel import divisible_experts
from finetune_trainer.model.experts import has_experts
from finetune_trainer.model.loading import kept_in_fp32
from support.architectures import MODEL_TYPES, class_of, load_text_path, save_default_config
from support.data import jsonl
from support.distillation import distillation_job
from support.engines import Case
from support.images import save_picture, save_vision_model, turn
from support.mixtures import MIXTURES, ON_ATTENTION, ON_EXPERTS, Mixture, train_mixtures
from support.pairs import as_row, random_pairs
from support.ranks import run_ranks
from support.reinforcement import grpo_job
from support.runs import TinyJob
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


def _job(folder, **sections):
    return TinyJob.create(folder, "qwen3_moe", WIDE, dataset={"evalFraction": 0.2}, **sections)


def _dpo(folder):
    (folder / "pairs.jsonl").write_text(jsonl(map(as_row, random_pairs([(9, 4, 7), (20, 3, 3), (5, 12, 2)]))))
    sections = {"dataset": {"uri": "pairs.jsonl"}, "training": {"objective": "dpo", "maxSteps": 2, "batchSize": 3}}
    return TinyJob.create(folder, "qwen3_moe", WIDE, **sections, runtime={"packing": "never"})


def _from_an_adapter(folder, **sections):
    first = _job(folder, lora=ON_EXPERTS)
    first.train()
    return TinyJob.create(folder, "qwen3_moe", WIDE).variant("second", model={"uri": str(first.output)}, **sections)


def _with_images(folder):
    save_vision_model(folder / "base", "qwen3_vl_moe")
    save_picture(folder / "a.png", (24, 16), 0)
    seeing = {"messages": [turn("user", None, "What is it?"), turn("assistant", "A cat")], "images": ["a.png"]}
    rows = [seeing, {"messages": [turn("user", "What is the time?"), turn("assistant", "Noon")]}]
    (folder / "rows.jsonl").write_text(jsonl(rows))
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "rows.jsonl"}, "training": {"maxSteps": 2, "batchSize": 2}}
    return TinyJob.write(folder, "job", spec)


def _classifier(folder):
    rows = [{"text": f"Number {number} " * (number % 3 + 1), "label": str(number % 3)} for number in range(9)]
    (folder / "labelled.jsonl").write_text(jsonl(rows))
    dataset = {"uri": "labelled.jsonl", "columns": {"text": "text", "label": "label"}}
    return TinyJob.create(folder, "qwen3_moe", WIDE, dataset=dataset, training={"objective": "classification"})


WIDE = MIXTURES["qwen3_moe"] | {"hidden_size": 64, "moe_intermediate_size": 64}
"""NF4 needs widths that 64 divides."""
JOBS = {
    "LoRA on experts, merged": partial(_job, lora=ON_EXPERTS, output={"merged": True}),
    "NF4": partial(_job, lora=ON_EXPERTS, model={"quantization": "nf4"}),
    "INT8": partial(_job, lora=ON_ATTENTION, model={"quantization": "int8"}),
    "frozen parts": partial(_job, training={"freeze": [r".*embed_tokens.*", r".*layers\.0\..*", r".*\.down_proj"]}),
    "experts as FSDP's blocks": partial(_job, runtime={"fsdpWrap": ["Qwen3MoeExperts", "Qwen3MoeAttention"]}),
    "only evaluating": partial(_job, training={"maxSteps": 0}),
    "DPO, one sequence at a time": _dpo,
    "a teacher with experts": partial(distillation_job, student="mixtral", teacher="mixtral"),
    "GRPO": partial(grpo_job, family="mixtral", training={"reinforcement": {"groupSize": 4, "kl": 0.1}}),
    "GRPO with LoRA": partial(grpo_job, family="mixtral", lora=ON_EXPERTS),
    "an earlier adapter, continued": partial(_from_an_adapter, lora=ON_EXPERTS),
    "an earlier adapter, merged": _from_an_adapter,
    "images": _with_images,
    "classification": _classifier,
}


def jobs(names):
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as folder, architectures.without_step_check():
            job = JOBS[name](Path(folder))
            plain, divided = job.variant("plain"), job.variant("divided", runtime={"expertParallel": 2})
            plain.train()
            divided.train(2)
            expected, found = _results(plain), _results(divided)
        wrong = [key for key, own in expected.items() if not (found[key] - own).norm() <= 1e-3 * own.norm() + 1e-6]
        yield name, "wrong" if wrong or not expected else "matches", wrong or f"{len(expected)} results"


def _results(job):
    """The metrics and every exported tensor. AdamW magnifies rounding, so these agree less closely than gradients."""
    lines = [*job.curve(), {"before": job.record().get("evalLossBefore")}]
    numbers = {(n, name): own for n, line in enumerate(lines) for name, own in line.items() if type(own) is float}
    results = {key: torch.tensor(own) for key, own in numbers.items() if "Seconds" not in key[1]}
    for file in Path(job.output).glob("m*/*.safetensors"):
        results |= {(file.parent.name, name): own for name, own in load_file(file).items()}
    return results


SWEEPS = {"layouts": layouts, "architectures": every_architecture, "jobs": jobs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", nargs="+", choices=SWEEPS, default=list(SWEEPS))
    parser.add_argument("--only", nargs="+", help="model types, or names of jobs")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    logging.getLogger("finetune_trainer").setLevel(logging.ERROR)
    counts = Counter()
    for sweep in options.sweeps:
        for name, verdict, remark in SWEEPS[sweep](options.only):
            print(name, verdict, remark or "", sep="\t", flush=True)
            counts[verdict] += 1
    print(dict(counts))
    sys.exit(any(counts[failure] for failure in architectures.FAILURES))


if __name__ == "__main__":
    main()
