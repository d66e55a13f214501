"""Train every causal-LM architecture of the installed transformers at a tiny size, and compare each with stock.

The trainer runs as in a job, under FSDP and with the start-up check: in full in fp32 on two ranks, and then in bf16
with the GPU's fused layers, in full on one rank and with LoRA on two. Its loss and gradients are compared on other
documents, longer than the start-up check's, in a model whose windows and thresholds differ from its miniature's.
"""

import argparse
import collections
import json
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from finetune_api.errors import JobError
from finetune_trainer.base.comparison import randomize
from finetune_trainer.checks.miniature import MiniatureScale, miniature
from finetune_trainer.model.architecture import find_architecture
from support.engines import Case, step_was_checked, use_gpu_fusions
from support.half_precision import HalfPrecisionCase, StockFailed
from support.ranks import run_ranks
from support.stock import differences, random_rows, stock_step

TABLE = ROOT / "docs" / "models.md"
SCALE = MiniatureScale(vocabulary=256, threshold=32, rope_length=48)
ROWS = random_rows([3, 70, 45, 2, 26], vocabulary=64)
SECONDS_EACH = 300
STEPS = (4, 32)
"""In bf16, what is outside the tolerance over the first few steps is judged on the larger number."""
# What the default configs leave out, or make too deep to compare in fp32.
SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "glm4_moe": {"head_dim": 128},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
    },
    "kolibri1_1": {"num_hidden_layers": 5},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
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
    "median": "Matches in its median step, but not over all steps",
    "no reference": "Stock itself cannot take the step",
    "refused": "Refused",
    "crashed": "Fails with an error",
    "wrong": "Further away than that",
}
FAILURES = ("wrong", "crashed")
EXPLAINED = {("jetmoe", "bf16 full")}
"""Its first router sees only the token, so one token that rounding sends to another expert recurs in most steps."""
HALF_MODES = {"bf16 full": False, "bf16 LoRA": True}


def build(model_type, folder):
    """Saves the tiny model, and returns stock's result for it as loaded from those files."""
    signal.alarm(SECONDS_EACH)
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {}))
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    config.save_pretrained(folder)
    architecture = miniature(find_architecture(folder, "causal-lm", trust_remote_code=False), SCALE)
    for lively in (True, False):
        torch.manual_seed(0)
        model = architecture.build("eager")
        if lively:
            randomize(model)
        model.save_pretrained(folder)
        if reference := steady_reference(folder):
            return reference
    raise ArithmeticError("stock does not match itself when its weights move by one rounding step")


def steady_reference(folder):
    """None for weights at which the model is chaotic, where no two orders of summing would agree."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    stock.config.use_cache = stock.config.get_text_config().use_cache = False
    reference = stock_step(stock.train(), ROWS)
    for parameter in stock.parameters():
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    return None if differences(stock_step(stock, ROWS), reference) else reference


def judge(model_type):
    """A verdict and a remark for each mode. bf16 is tried only for what trains in fp32."""
    getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])  # Imported once, before the ranks are forked.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        verdicts = {"fp32": judge_fp32(model_type, folder)}
        if verdicts["fp32"][0] in ("cp", "packed", "single"):
            with pytest.MonkeyPatch.context() as monkeypatch:
                use_gpu_fusions(monkeypatch)
                verdicts |= {mode: judge_bf16(folder, lora) for mode, lora in HALF_MODES.items()}
    return verdicts


def judge_fp32(model_type, folder):
    try:
        (reference,) = run_ranks(1, build, model_type, folder)
    except Exception as error:
        return "unbuildable", summary(error)
    try:
        record, verdict = train(folder)
    except JobError as error:
        return "refused", error.message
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
    """One step can outweigh all others, on either side, as when rounding sends a token to another expert.

    To tell that from a fault, a model that is too far away over all its steps is judged again by its median step.
    """
    for steps in STEPS:
        verdict, remark = compare_bf16(folder, lora, steps=steps)
        if verdict != "wrong":
            return verdict, remark
    verdict, by_median = compare_bf16(folder, lora, steps=STEPS[-1], by_median_step=True)
    return "median" if verdict == "matches" else verdict, f"{remark} By the median step: {by_median}"


def compare_bf16(folder, lora, **settings):
    try:
        runtime, too_far = HalfPrecisionCase(folder, lora, may_be_unchecked=True, **settings).compare(2 if lora else 1)
    except StockFailed as error:
        return "no reference", str(error)
    except JobError as error:
        return "refused", error.message
    except Exception as error:
        return "crashed", summary(error)
    remarks = [f"{settings['steps']} step(s); fused: {', '.join(runtime.fused_layers)}."]
    remarks += [note for note in runtime.notes if "fused" in note or not step_was_checked(runtime)]
    if not too_far:
        return "matches", " ".join(remarks)
    worst = max(too_far, key=too_far.get)
    return "wrong", " ".join([f"{worst} is {too_far[worst]:.2f} times as far, of {len(too_far)}.", *remarks])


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
    lines += ["", "| In bf16 | Full | LoRA |", "|---|---|---|"]
    for key, title in HALF_VERDICTS.items():
        lines.append(f"| {title} | {' | '.join(cell(model_types_with(verdicts, mode, key)) for mode in HALF_MODES)} |")
    tables = "\n".join(lines)
    TABLE.write_text(re.sub(r"(?s)(<!-- sweep -->\n).*(<!-- /sweep -->)", rf"\1{tables}\n\2", TABLE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="only these; the table is written when all have a verdict")
    parser.add_argument("--results", type=Path, help="keep verdicts in this JSON file, and take up from it")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    verdicts = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    for model_type in arguments.model_types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - verdicts.keys()):
        verdicts[model_type] = judge(model_type)
        for mode, verdict in verdicts[model_type].items():
            print(model_type, mode, *verdict, sep="\t", flush=True)
        if arguments.results:
            arguments.results.write_text(json.dumps(verdicts))
    counts = collections.Counter(verdict for modes in verdicts.values() for verdict, _ in modes.values())
    print(dict(counts))
    if verdicts.keys() >= MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        write_tables(verdicts)
    failed = {(name, mode) for name in verdicts for mode, (verdict, _) in verdicts[name].items() if verdict in FAILURES}
    sys.exit(1 if failed - EXPLAINED else 0)


if __name__ == "__main__":
    main()
