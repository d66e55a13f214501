"""Train every causal and multimodal architecture of transformers at a tiny size, and compare each with stock.

The trainer runs as in a job, under FSDP and with the start-up check: in full in fp32 on two ranks, and then in bf16
with the GPU's fused layers, in full on one rank and with LoRA on two. Its loss and gradients are compared on other
documents, longer than the start-up check's, in a model whose windows and thresholds differ from its miniature's.
Last, a job exports it in full and another with LoRA, and stock loads the results under the base's class.
"""

import argparse
import collections
import json
import logging
import os
import re
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import peft.tuners.lora.bnb  # noqa: F401  Imported once, and not again in every forked rank.
import pytest
import torch
import transformers
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.checks import startup
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_support import check_trainable
from support.architectures import MODEL_TYPES, class_of, load_text_path, save_tiny_checkpoint
from support.engines import Case, use_gpu_fusions
from support.exports import export_faults, token_job, train_for_logits
from support.half_precision import HalfPrecisionCase, StockFailed
from support.ranks import run_ranks
from support.stock import differences, random_rows, stock_step
from support.wide_matmuls import widen_bf16_matmuls

TABLE = ROOT / "docs" / "models.md"
ROWS = random_rows([3, 70, 45, 2, 26], vocabulary=64)
SECONDS_EACH = 300
PERTURBATIONS = 3
"""A chaotic model can match itself once by luck."""
STEPS = (8, 32)
"""In bf16, what is outside the tolerance over the first few steps is judged on the larger number."""
VERDICTS = {
    "cp": "Packed, with context parallelism",
    "packed": "Packed, without context parallelism",
    "single": "One document at a time",
    "refused": "Refused",
    "unbuildable": "Not buildable at a tiny size, so not compared",
    "crashed": "Fails with an error",
    "wrong": "Silently wrong",
}
HALF_VERDICTS = {
    "matches": "Matches stock",
    "not shown": "Matches, but stock's own distance is above a quarter on some gradient, which shows nothing",
    "no reference": "Stock itself cannot take the step",
    "refused": "Refused",
    "crashed": "Fails with an error",
    "wrong": "Further away than that",
}
EXPORT_VERDICTS = {
    "matches": "Has the base's form and the trained model's logits",
    "refused": "Refused",
    "alarm": "Fails its own check",
    "crashed": "Fails with an error",
    "wrong": "Differs",
}
CHECK_VERDICTS = {
    "checked": "Judges every gradient, and passes",
    "unchecked": "Names some gradients as unchecked",
    "alarm": "Raises a false alarm",
}
FAILURES = ("wrong", "crashed", "alarm")
HALF_MODES = {"bf16 full": False, "bf16 LoRA": True}
EXPORT_MODES = {"export full": {}, "export LoRA": {"lora": {"rank": 4}, "output": {"merged": True}}}
TRAINED = ("cp", "packed", "single")


def build(model_type, folder):
    """Saves the tiny model, and returns stock's result for it as loaded from those files."""
    signal.alarm(SECONDS_EACH)
    for lively in (True, False):
        save_tiny_checkpoint(model_type, folder, lively)
        if reference := steady_reference(folder):
            return reference
    raise ArithmeticError("stock does not match itself when its weights move by one rounding step")


def steady_reference(folder):
    """None for weights at which the model is chaotic, where no two orders of summing would agree."""
    stock = load_text_path(folder)
    reference = stock_step(stock.train(), ROWS)
    torch.manual_seed(0)
    for _ in range(PERTURBATIONS):
        for parameter in stock.parameters():
            parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
        if differences(stock_step(stock, ROWS), reference):
            return None
    return reference


def judge(model_type, known):
    """A verdict and a remark for each mode that `known` lacks. The others are tried only for what trains in fp32."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "base")
        try:
            refuse_by_type(model_type, Path(name))
            (reference,) = run_ranks(1, build, model_type, folder)
        except JobError as error:
            return {"fp32": ("refused", error.message)}
        except Exception as error:
            return {"fp32": ("unbuildable", summary(error))}
        class_of(folder)  # Imported once, before the ranks are forked.
        verdicts = {"fp32": known.get("fp32") or judge_fp32(folder, reference)}
        if verdicts["fp32"][0] in TRAINED:
            half = Path(name, "half")
            run_ranks(1, partial(save_tiny_checkpoint, model_type, half, for_bf16=True))
            with pytest.MonkeyPatch.context() as monkeypatch:
                use_gpu_fusions(monkeypatch)
                verdicts |= {mode: known.get(mode) or judge_bf16(half, lora) for mode, lora in HALF_MODES.items()}
            verdicts |= {mode: known.get(mode) or judge_export(folder, mode) for mode in EXPORT_MODES}
    return verdicts


def is_judged(modes):
    return "fp32" in modes and (modes["fp32"][0] not in TRAINED or modes.keys() >= {*HALF_MODES, *EXPORT_MODES})


def refuse_by_type(model_type, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    check_trainable(ModelConfig(UPath(folder)), "causal-lm", trust_code=False)


def judge_fp32(folder, reference):
    try:
        record, verdict = train(folder)
    except JobError as error:
        return refusal(error)
    except Exception as error:
        return "crashed", summary(error)
    if wrong := differences(record.result(), reference):
        return "wrong", " ".join([f"{verdict}: {wrong[0]}", *record.runtime.notes])
    return verdict, " ".join(record.runtime.notes)


def train(folder):
    """Two ranks with context parallelism where the trainer accepts that, and otherwise two without."""
    try:
        case = Case(folder, ROWS, {"runtime": {"packing": "always"}}, {"contextParallel": 2}, may_be_unchecked=True)
        return case.train(2), "cp"
    except JobError as error:
        if error.field not in ("spec.runtime.contextParallel", "spec.runtime.packing"):
            raise
    record = Case(folder, ROWS, plan={"microBatchTokens": 128}, may_be_unchecked=True).train(2)
    return record, "packed" if record.runtime.packing else "single"


def judge_bf16(folder, lora):
    """The remark keeps the notes of the start-up check, which runs with the first number of steps only."""
    few, many = (HalfPrecisionCase(folder, lora, steps=steps, may_be_unchecked=True) for steps in STEPS)
    verdict, remark = compare_bf16(few)
    if verdict != "wrong":
        return verdict, remark
    with without_step_check():
        verdict, second_remark = compare_bf16(many)
    return verdict, f"{second_remark} Before: {remark}"


def without_step_check():
    return mock.patch.object(startup, "verify_step", lambda _, settings, **__: (settings, []))


def compare_bf16(case):
    try:
        runtime, too_far = case.compare(2 if case.lora else 1)
    except StockFailed as error:
        return "no reference", str(error)
    except JobError as error:
        return refusal(error)
    except Exception as error:
        return "crashed", summary(error)
    remarks = [f"{case.steps} steps; fused: {', '.join(runtime.fused_layers)}.", *runtime.notes]
    if too_far:
        worst = max(too_far, key=too_far.get)
        return "wrong", " ".join([f"{worst} is {too_far[worst]:.2f} times as far, of {len(too_far)}.", *remarks])
    if case.not_shown:
        return "not shown", " ".join([f"{case.not_shown[0]}, of {len(case.not_shown)}.", *remarks])
    return "matches", " ".join(remarks)


def refusal(error):
    """The model is right as far as anything shows, so a failed start-up check is a false alarm."""
    return "alarm" if error.reason == Reason.KERNEL_CHECK_FAILED else "refused", error.message


def check_verdict(verdict, remark):
    """What the start-up check made of a model, from the notes in a mode's remark. None if it did not run."""
    if verdict == "alarm" or "Training without" in remark:
        return "alarm"
    if verdict in ("refused", "unbuildable", "no reference", "crashed"):
        return None
    return "unchecked" if re.search("Unchecked in|No step", remark) else "checked"


def judge_export(folder, mode):
    """In full on two ranks, and with LoRA on one. The step check is left out, as the other modes have run it."""
    job = token_job(folder.parent, mode.lower().replace(" ", "-"), **EXPORT_MODES[mode])
    try:
        with without_step_check():
            logits = train_for_logits(job, ranks=1 if EXPORT_MODES[mode] else 2)
        (faults,) = run_ranks(1, export_faults, job, logits)
    except JobError as error:
        return ("alarm", error.message) if error.reason == Reason.EXPORT_CHECK_FAILED else refusal(error)
    except Exception as error:
        return "crashed", summary(error)
    if faults:
        return "wrong", "; ".join(faults[:3])
    return "matches", " ".join(check["notLoaded"] or "" for check in job.record()["exportChecks"].values()).strip()


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"


def model_types_with(verdicts, mode, verdict):
    return sorted(name for name, modes in verdicts.items() if mode in modes and modes[mode][0] == verdict)


def write_tables(verdicts):
    def cell(names):
        """A long list would only say that most models work."""
        listed = ", ".join(f"`{name}`" for name in names)
        return f"{len(names)}: {listed}" if 0 < len(names) < 100 else str(len(names))

    lines = [f"| In fp32, transformers {transformers.__version__} | Model types |", "|---|---|"]
    lines += [f"| {title} | {cell(model_types_with(verdicts, 'fp32', key))} |" for key, title in VERDICTS.items()]
    for heading, modes, titles in (("In bf16", HALF_MODES, HALF_VERDICTS), ("Export", EXPORT_MODES, EXPORT_VERDICTS)):
        lines += ["", f"| {heading} | Full | LoRA |", "|---|---|---|"]
        for key, title in titles.items():
            lines.append(f"| {title} | {' | '.join(cell(model_types_with(verdicts, mode, key)) for mode in modes)} |")
    checked_modes = ("fp32", *HALF_MODES)
    of_check = {
        name: {mode: (check_verdict(*modes[mode]),) for mode in checked_modes if mode in modes}
        for name, modes in verdicts.items()
    }
    lines += ["", "| The start-up check | fp32 | bf16, full | bf16, LoRA |", "|---|---|---|---|"]
    for key, title in CHECK_VERDICTS.items():
        lines.append(
            f"| {title} | {' | '.join(cell(model_types_with(of_check, mode, key)) for mode in checked_modes)} |"
        )
    tables = "\n".join(lines)
    TABLE.write_text(re.sub(r"(?s)(<!-- sweep -->\n).*(<!-- /sweep -->)", rf"\1{tables}\n\2", TABLE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these; the table is written when all have a verdict")
    parser.add_argument("--results", type=Path, help="keep verdicts in this JSON file, and take up from it")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    widen_bf16_matmuls()
    logging.getLogger("finetune_trainer").setLevel(logging.ERROR)  # The remarks have the notes.
    verdicts = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    for model_type in arguments.model_types or MODEL_TYPES:
        if is_judged(verdicts.get(model_type, {})):
            continue
        verdicts[model_type] = judge(model_type, verdicts.get(model_type, {}))
        for mode, verdict in verdicts[model_type].items():
            print(model_type, mode, *verdict, sep="\t", flush=True)
        if arguments.results:
            arguments.results.write_text(json.dumps(verdicts))
    counts = collections.Counter(verdict for modes in verdicts.values() for verdict, _ in modes.values())
    print(dict(counts))
    if all(is_judged(verdicts.get(model_type, {})) for model_type in MODEL_TYPES):
        write_tables(verdicts)
    results = [result for modes in verdicts.values() for result in modes.values()]
    sys.exit(any(verdict in FAILURES or check_verdict(verdict, remark) == "alarm" for verdict, remark in results))


if __name__ == "__main__":
    main()
