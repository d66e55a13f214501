"""transformers' side of `classifier_speed.py`: its Trainer on padded batches, with a line of metrics for each step."""

import json
import time
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from trl_run import ON_GPU, use_our_matmuls


class Lines(TrainerCallback):
    """The last line is written by `train`, once it has the accuracy."""

    def __init__(self, path):
        self.path = path
        self.last = {}

    def on_log(self, _, state, *__, logs, **___):
        if "loss" in logs:
            self.last = {"loss": float(logs["loss"]), "time": time.time()}
            if state.global_step < state.max_steps:
                self.write()

    def write(self, **metrics):
        with self.path.open("a") as file:
            print(json.dumps(self.last | metrics), file=file)


def tokenized(path, tokenizer, label2id):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [{"input_ids": tokenizer(row["text"])["input_ids"], "label": label2id[row["label"]]} for row in rows]


def train(job):
    use_our_matmuls()
    spec, mode = job["spec"], job["mode"]
    training, size = spec["training"], spec["training"]["batchSize"]
    model = AutoModelForSequenceClassification.from_pretrained(spec["model"]["uri"])
    tokenizer = AutoTokenizer.from_pretrained(spec["model"]["uri"])
    rows, held_out = (tokenized(spec["dataset"][key], tokenizer, model.config.label2id) for key in ("uri", "evalUri"))
    # Within a step the order does not matter, and sorting it leaves less padding in each micro-batch.
    steps = (sorted(rows[at : at + size], key=lambda row: len(row["input_ids"])) for at in range(0, len(rows), size))
    settings = TrainingArguments(
        output_dir=spec["output"]["uri"],
        bf16=ON_GPU,
        use_cpu=not ON_GPU,
        per_device_train_batch_size=size // mode["parts"],
        gradient_accumulation_steps=mode["parts"],
        train_sampling_strategy=mode["sampling"],
        max_steps=training["maxSteps"],
        learning_rate=training["learningRate"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lines = Lines(Path(spec["output"]["uri"]) / "metrics.jsonl")
    dataset = Dataset.from_list([row for step in steps for row in step])
    trainer = Trainer(model, settings, train_dataset=dataset, processing_class=tokenizer, callbacks=[lines])
    # The classifier's loss ignores `num_items_in_batch`, so the Trainer would add up the micro-batches' means.
    trainer.model_accepts_loss_kwargs = False
    trainer.train()
    result = trainer.predict(Dataset.from_list(held_out))
    lines.write(evalAccuracy=float((result.predictions.argmax(axis=1) == result.label_ids).mean()))
    time.sleep(60)  # The benchmark ends this process, and takes one that ends by itself for a failure.
