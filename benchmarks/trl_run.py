"""TRL's side of `trainer_speed.py`: SFTTrainer on pre-tokenized rows, with a line of metrics for each step."""

import json
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Lines(TrainerCallback):
    def __init__(self, path):
        self.path = path

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_log(self, *_, logs, **__):
        with self.path.open("a") as file:
            print(json.dumps({"loss": float(logs["loss"]), "seconds": time.perf_counter() - self.started}), file=file)


def train(job):
    spec, micro_batch = job["spec"], job["microBatch"]
    training, output = spec["training"], Path(spec["output"]["uri"])
    if job["onednn"]:
        from finetune_trainer.kernels.cpu.onednn import use_onednn

        use_onednn()
    adapters = None
    if "lora" in spec:
        from peft import LoraConfig

        adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    on_gpu = torch.cuda.is_available()
    settings = SFTConfig(
        output_dir=str(output),
        model_init_kwargs={"dtype": torch.float32},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=training["batchSize"] // micro_batch,
        padding_free=job["paddingFree"],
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
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    callbacks = [Lines(output / "metrics.jsonl")]
    SFTTrainer(spec["model"]["uri"], settings, train_dataset=rows, peft_config=adapters, callbacks=callbacks).train()
