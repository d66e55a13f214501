"""TRL's side of `image_speed.py`: SFTTrainer on chats with images, with a line of metrics for each step."""

import json
import time
from pathlib import Path

from datasets import Dataset, Image, List
from peft import LoraConfig
from trl import SFTTrainer
from trl_run import Lines, settings_of, use_our_matmuls


class LinesWithCollating(Lines):
    """TRL makes a step's pixels before that step begins."""

    def on_step_begin(self, *_, **__):
        pass

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_log(self, *arguments, **options):
        super().on_log(*arguments, **options)
        self.started = time.perf_counter()


def without_the_last_newline(collate):
    """`finetune run` trains up to the end token. With answers of one word, the newline would show in the loss."""

    def collated(examples):
        batch = collate(examples)
        for labels, mask in zip(batch["labels"], batch["attention_mask"], strict=True):
            labels[mask.nonzero()[-1]] = -100
        return batch

    return collated


def train(job):
    spec = job["spec"]
    use_our_matmuls()
    file = Path(spec["dataset"]["uri"])
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    rows = [row | {"images": [str(file.parent / name) for name in row["images"]]} for row in rows]
    mode = job["mode"] | {"weights": "float32", "gpu_kernels": False, "checkpointing": False, "padding_free": False}
    trainer = SFTTrainer(
        spec["model"]["uri"],
        settings_of({"spec": spec, "mode": mode}),
        train_dataset=Dataset.from_list(rows).cast_column("images", List(Image())),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"),
        callbacks=[LinesWithCollating(Path(spec["output"]["uri"]) / "metrics.jsonl")],
    )
    trainer.data_collator = without_the_last_newline(trainer.data_collator)
    trainer.train()
