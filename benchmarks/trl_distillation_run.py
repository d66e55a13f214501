"""TRL's side of `distillation_speed.py`, with a line of metrics for each step."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq
from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl_run import ON_GPU, Lines, use_our_matmuls


def with_answers_of(samples):
    # Our run was ended in the middle of a step, so the last line may be unfinished.
    lines = map(json.loads, samples.read_text().split("\n")[:-1])
    answers = {tuple(line["promptIds"]): line["answerIds"] for line in lines}

    class Trainer(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *arguments, **options):
            own = super()._generate_single_turn(prompt_ids, *arguments, **options)
            return [answers.get(tuple(ids), answer) for ids, answer in zip(prompt_ids, own, strict=True)]

    return Trainer


def train(job):
    use_our_matmuls()
    spec, micro_batch = job["spec"], job["mode"]["micro_batch"]
    training, output = spec["training"], Path(spec["output"]["uri"])
    settings = {
        "output_dir": str(output),
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": training["batchSize"] // micro_batch,
        "max_steps": training["maxSteps"],
        "learning_rate": training["learningRate"],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(spec["model"]["uri"])
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    models = [
        AutoModelForCausalLM.from_pretrained(spec[key]["uri"], dtype=torch.float32) for key in ("model", "teacher")
    ]
    common = {"train_dataset": rows, "processing_class": tokenizer, "callbacks": [Lines(output / "metrics.jsonl")]}
    if training["distillation"]["onPolicy"]:
        limit = spec["generation"]["maxNewTokens"]
        config = DistillationConfig(**settings, max_completion_length=limit, shuffle_dataset=False)
        with_answers_of(Path(job["samples"]))(*models, args=config, **common).train()
    else:
        config = GKDConfig(**settings, lmbda=0, beta=0, train_sampling_strategy="sequential")
        GKDTrainer(*models, args=config, data_collator=DataCollatorForSeq2Seq(tokenizer), **common).train()
