"""The host's time for one micro-batch of a full fine-tune on one rank in bf16, beside TRL's.

The model has the layers and heads of Llama-3.2-1B and almost no width, so the time is that of Python, autograd and
torch's dispatcher. A GPU waits for this when micro-batches are small. Both trainers run on CPU in this process, in
alternating rounds, and a round's figure is its process CPU time. `finetune run` uses its fused layers, compiled as on
a GPU but for the CPU, which needs a C++ compiler. TRL runs without Liger, whose kernels need a GPU, and its
fastest mode is the one to compare with. Figures are medians of the rounds.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
import torch
from datasets import Dataset
from processor import describe_processor
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from finetune_api.plan import Plan
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.kernels.attention.segmentwise import sdpa
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.roles import tuned_role
from finetune_trainer.model.transforms import fusing
from finetune_trainer.objectives.causal_lm import CausalLm
from finetune_trainer.packing.batch_source import StepBatch
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from finetune_trainer.training.accumulation import Accumulator
from support.placement import job_spec
from support.published_models import config_of
from support.simulation import fake_ranks
from support.tokenizers import save_tiny_tokenizer

TOKENS = list(range(5, 13))
MICRO_BATCHES = 8


def save_narrow_model(folder):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 2, "vocab_size": 320}
    config = config_of("Llama-3.2-1B", **narrow)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_tiny_tokenizer(folder)


def our_micro_batches(folder, plan, mesh):
    """Returns a function that takes a step's micro-batches through the model."""
    spec = job_spec()
    architecture = find_architecture(folder, CAUSAL_LM, trust_remote_code=False)
    settings = BuildSettings(
        spec.model, tuned_role(spec), spec.runtime, plan, mesh, PACKED_ATTENTION, sdpa, LogitTransform()
    )
    with mock.patch.object(fusing, "fusions_for", return_value=fusing.GPU_FUSIONS):
        build = build_model(architecture, folder, settings)
    if build.notes:
        sys.exit("\n".join(build.notes))
    print(f"Fused layers: {', '.join(build.fused_layers)}")
    training = spec.training.resolved(lora=False)
    accumulator = Accumulator(build, CausalLm(training, architecture.config, folder))
    micro_batch = Packer().micro_batch([[next_token_document(np.array(TOKENS), np.array(TOKENS))]], 1)
    scaler = torch.amp.GradScaler("cpu", enabled=False)

    def run():
        accumulator.backward(StepBatch([micro_batch] * MICRO_BATCHES), scaler)
        build.checkpoint_model.zero_grad()

    return run


def trl_micro_batches(folder, weights, *, autocast):
    settings = SFTConfig(
        output_dir=str(folder / "out"),
        model_init_kwargs={"dtype": weights},
        bf16=autocast,
        use_cpu=True,
        gradient_checkpointing=False,
        max_length=None,
        max_steps=1,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(str(folder), settings, train_dataset=Dataset.from_list([{"input_ids": TOKENS}]))
    trainer.train()  # This wraps the model for mixed precision.
    batch = next(iter(trainer.get_train_dataloader()))

    def run():
        for _ in range(MICRO_BATCHES):
            trainer.training_step(trainer.model_wrapped, dict(batch), torch.tensor(len(TOKENS)))
        trainer.model.zero_grad()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # oneDNN's set-up for a bf16 matmul costs far more than the launch of a GPU kernel.
    torch.backends.mkldnn.enabled = False
    layout = {"shard_size": 1, "context_parallel": 1, "activation_checkpointing": False, "keep_gathered": True}
    plan = Plan(
        vendor="cpu",
        attention="sdpa",
        precision="bf16",
        nodes=1,
        processes_per_node=1,
        micro_batch_tokens=256,
        **layout,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_narrow_model(folder)
        contestants = {
            "TRL, bf16 weights": trl_micro_batches(folder, torch.bfloat16, autocast=False),
            "TRL, bf16 weights and autocast": trl_micro_batches(folder, torch.bfloat16, autocast=True),
            "TRL, fp32 weights and autocast": trl_micro_batches(folder, torch.float32, autocast=True),
        }
        with fake_ranks(plan) as mesh:
            contestants["finetune run"] = our_micro_batches(folder, plan, mesh)
            milliseconds = {label: [] for label in contestants}
            for _ in range(1 + options.rounds):
                for label, run in contestants.items():
                    started = time.process_time()
                    run()
                    milliseconds[label].append(1000 * (time.process_time() - started) / MICRO_BATCHES)
    print(describe_processor())
    medians = {}
    for label, (_warm_up, *rounds) in milliseconds.items():
        medians[label] = median(rounds)
        print(f"{label}: {medians[label]:.1f} ms for a micro-batch ({min(rounds):.1f} to {max(rounds):.1f})")
    print(f"{medians.pop('finetune run') / min(medians.values()):.2f} x the time of TRL's best mode")


if __name__ == "__main__":
    main()
