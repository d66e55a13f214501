"""TRL's side of `reward_speed.py`: RewardTrainer on pairs of chats, with a line of metrics for each step."""

import json
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import RewardConfig, RewardTrainer
from trl_run import ON_GPU, Lines, use_our_matmuls


def train(job):
    use_our_matmuls()
    spec, pairs_at_a_time = job["spec"], job["micro_batch"]
    training, output = spec["training"], Path(spec["output"]["uri"])
    settings = RewardConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": torch.float32},
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=False,
        per_device_train_batch_size=pairs_at_a_time,
        gradient_accumulation_steps=training["batchSize"] // pairs_at_a_time,
        max_length=None,
        train_sampling_strategy="sequential",
        max_steps=training["maxSteps"],
        learning_rate=training["learningRate"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapters = None
    if "lora" in spec:
        adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS")
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    callbacks = [Lines(output / "metrics.jsonl")]
    trainer = RewardTrainer(
        spec["model"]["uri"], settings, train_dataset=rows, peft_config=adapters, callbacks=callbacks
    )
    tokens = sum(len(row["chosen_ids"]) + len(row["rejected_ids"]) for row in trainer.train_dataset)
    (output / "tokens").write_text(str(tokens))
    trainer.train()
