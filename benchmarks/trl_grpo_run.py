"""TRL's side of `grpo_speed.py`: GRPOTrainer on the same prompts and reward, with a line of metrics for each step."""

import json
import runpy
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl_run import ON_GPU, Lines, use_our_matmuls

GROUP_SIZE = 8


def train(job):
    use_our_matmuls()
    spec, mode = job["spec"], job["mode"]
    training, output = spec["training"], Path(spec["output"]["uri"])
    settings = GRPOConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": torch.float32},
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=False,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=mode["micro_batch"],
        gradient_accumulation_steps=training["batchSize"] * GROUP_SIZE // mode["micro_batch"],
        max_completion_length=spec["generation"]["maxNewTokens"],
        shuffle_dataset=False,
        max_steps=training["maxSteps"],
        learning_rate=training["learningRate"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    GRPOTrainer(
        spec["model"]["uri"],
        runpy.run_path(spec["code"]["uri"])[spec["graders"][0]["function"].partition(":")[2]],
        settings,
        train_dataset=rows,
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Lines(output / "metrics.jsonl")],
    ).train()
