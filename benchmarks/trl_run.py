"""TRL's side of `trainer_speed.py`: SFTTrainer on pre-tokenized rows, with a line of metrics for each step."""

import json
import time
from functools import lru_cache
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AttentionInterface, BitsAndBytesConfig, TrainerCallback, utils
from trl import SFTConfig, SFTTrainer

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.attention.segmentwise import sdpa
from finetune_trainer.kernels.attention.varlen import torch_varlen
from finetune_trainer.kernels.cpu.onednn import onednn_is_faster, use_onednn
from finetune_trainer.packing.segments import Segments

ON_GPU = torch.cuda.is_available()


class Lines(TrainerCallback):
    def __init__(self, path):
        self.path = path

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_log(self, *_, logs, **__):
        with self.path.open("a") as file:
            print(json.dumps({"loss": float(logs["loss"]), "seconds": time.perf_counter() - self.started}), file=file)


def use_our_matmuls():
    """`finetune run` replaces torch's fp32 matmuls on some processors. That gain is open to TRL too, so it gets it."""
    if not ON_GPU and onednn_is_faster():
        use_onednn()


def best_attention():
    """flash-attn where it is installed. Without it transformers has no varlen attention, so TRL borrows torch's."""
    installed = {
        "flash_attention_3": utils.is_flash_attn_3_available(),
        "flash_attention_2": utils.is_flash_attn_2_available(),
        "flash_attention_4": utils.is_flash_attn_4_available(),
    }
    return next((name for name, available in installed.items() if available), "varlen")


def varlen_attention(module, query, key, value, attention_mask, *, scaling, position_ids, **_):
    """Attention over a padding-free batch, by the kernel that `finetune run` uses when it has no flash-attn."""
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    kernel = torch_varlen if ON_GPU else sdpa
    return kernel(q, k, v, _segments(position_ids), AttentionOptions(scaling))[None], None


AttentionInterface.register("varlen", varlen_attention)


@lru_cache(maxsize=1)
def _segments(position_ids):
    """Cached by the tensor's identity, so that only the first layer waits for the device."""
    starts = (position_ids[0] == 0).nonzero().flatten().cpu()
    lengths = starts.diff(append=torch.tensor([position_ids.size(1)])).tolist()
    return Segments.of(lengths, lengths).to(position_ids.device)


def settings_of(job):
    spec, mode = job["spec"], job["mode"]
    training = spec["training"]
    model_options = {"dtype": getattr(torch, mode["weights"])}
    if "quantization" in spec["model"]:
        model_options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model_options["dtype"]
        )
    if mode["gpu_kernels"]:
        model_options["attn_implementation"] = best_attention()
    return SFTConfig(
        output_dir=spec["output"]["uri"],
        model_init_kwargs=model_options,
        bf16=ON_GPU or mode["gpu_kernels"],
        use_cpu=not ON_GPU,
        # Liger's kernels are written in Triton, which has no CPU back end.
        use_liger_kernel=ON_GPU and mode["gpu_kernels"],
        gradient_checkpointing=mode["checkpointing"],
        per_device_train_batch_size=mode["micro_batch"],
        gradient_accumulation_steps=training["batchSize"] // mode["micro_batch"],
        padding_free=mode["padding_free"],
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


def train(job):
    spec = job["spec"]
    use_our_matmuls()
    adapters = None
    if "lora" in spec:
        from peft import LoraConfig

        adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list([json.loads(line) for line in Path(spec["dataset"]["uri"]).read_text().splitlines()])
    callbacks = [Lines(Path(spec["output"]["uri"]) / "metrics.jsonl")]
    settings = settings_of(job)
    SFTTrainer(spec["model"]["uri"], settings, train_dataset=rows, peft_config=adapters, callbacks=callbacks).train()
