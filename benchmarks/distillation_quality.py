"""Distils SmolLM2-135M-Instruct into a copy with fewer layers, and has stock transformers judge the export.

It prints the held-out KL divergence and agreement before and after, beside the figures that the job has reported.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import torch
from distillation_speed import save_student
from timed_runs import finetune_command
from transformers import AutoModelForCausalLM
from workloads import BATCH, download_model, rows_of, spec_of, write_job

HELD_OUT_STEPS = 4


@torch.no_grad()
def distance(student, teacher, rows):
    models = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (student, teacher)]
    divergences, agreements = [], []
    for row in rows:
        ids, trained = torch.tensor([row["input_ids"][:-1]]), torch.tensor(row["labels"][1:]) != -100
        log_p, log_q = (model(ids).logits[0, trained].log_softmax(dim=1) for model in models)
        divergences.append((log_q.exp() * (log_q - log_p)).sum(dim=1))
        agreements.append(log_p.argmax(dim=1) == log_q.argmax(dim=1))
    return f"KL {torch.cat(divergences).mean():.4f}, agreement {torch.cat(agreements).float().mean():.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSONL with question and answer, such as GSM8K; else random words")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    teacher = download_model()
    rows = rows_of("full", teacher, arguments.data, arguments.steps + HELD_OUT_STEPS)
    trained, held_out = rows[: arguments.steps * BATCH], rows[arguments.steps * BATCH :]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_student(teacher, student := f"{folder}/student", arguments.layers)
        spec = spec_of("full", student, arguments.steps) | {"teacher": {"uri": teacher}}
        spec["training"] |= {"objective": "distillation", "learningRate": 1e-3, "schedule": "linear"}
        spec["monitoring"] = {"evalEverySteps": arguments.steps}
        (folder / "held-out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
        command = finetune_command(write_job(folder, spec, trained))
        subprocess.run([*command, "--set", f"dataset.evalUri={folder}/held-out.jsonl"], check=True)
        last = json.loads((folder / "out/metrics.jsonl").read_text().splitlines()[-1])
        print(f"Before, by stock transformers: {distance(student, teacher, held_out)}")
        print(f"After, by stock transformers:  {distance(folder / 'out/model', teacher, held_out)}")
        print(f"After, as the job reports:     KL {last['evalLoss']:.4f}, agreement {last['evalTeacherAgreement']:.1%}")


if __name__ == "__main__":
    main()
