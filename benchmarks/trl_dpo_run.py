"""TRL's side of `preference_speed.py`: DPOTrainer on pairs of token ids, with a line of metrics for each step."""

import json
import time
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer
from trl_run import ON_GPU, Lines, use_our_matmuls


def train(job):
    use_our_matmuls()
    spec, mode = job["spec"], job["mode"]
    training, preference = spec["training"], spec["training"].get("preference", {})
    settings = DPOConfig(
        output_dir=spec["output"]["uri"],
        model_init_kwargs={"dtype": torch.float32},
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        gradient_checkpointing=False,
        per_device_train_batch_size=mode["micro_batch"],
        gradient_accumulation_steps=training["batchSize"] // mode["micro_batch"],
        precompute_ref_log_probs=mode["precompute"],
        loss_type=[preference.get("loss", "sigmoid")],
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
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if "lora" in spec else None
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    output = Path(spec["output"]["uri"])
    precompute, reference_seconds = DPOTrainer._precompute_ref_logps, []

    def timed_precompute(*arguments, **options):
        started = time.perf_counter()
        result = precompute(*arguments, **options)
        reference_seconds.append(time.perf_counter() - started)
        return result

    with (
        mock.patch.object(DPOTrainer, "_prepare_dataset", lambda _, dataset, *__, **___: dataset),
        mock.patch.object(DPOTrainer, "_precompute_ref_logps", timed_precompute),
    ):
        callbacks = [Lines(output / "metrics.jsonl")]
        trainer = DPOTrainer(
            spec["model"]["uri"], None, settings, train_dataset=rows, peft_config=adapters, callbacks=callbacks
        )
        (output / "reference_seconds").write_text(str(sum(reference_seconds)))
        trainer.train()
