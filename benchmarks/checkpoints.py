"""How long a checkpoint blocks training, against a synchronous save of the same state."""

import argparse
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, LlamaConfig
from upath import UPath

from finetune_api.spec.output import CheckpointSpec
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.files import remove_folder, write_durably

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


def trained_state(layers: int) -> TrainingState:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **SMOLLM2_135M))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return TrainingState(model, optimizer)


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def measure(output: UPath, state: TrainingState, rounds: int) -> dict[str, list[float]]:
    attempt = OutputAttempt(output, 1)
    write_durably(attempt.holder_path, b"")
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    checkpoints = Checkpointer(attempt, CheckpointSpec(keep=1), state, scaler, lambda _: None)
    checkpoints.reserve_memory(total_steps=10_000)
    checkpoints.wait()
    first = seconds(checkpoints.save_in_background, 1, b"")
    checkpoints.wait()
    plain, hashed, blocked = [], [], []
    for step in range(2, 2 + 2 * rounds, 2):
        plain.append(seconds(dcp.save, state.tensors(), checkpoint_id=str(output / "plain")))
        remove_folder(output / "plain")
        hashed.append(seconds(checkpoints.save_now, step, b""))
        blocked.append(seconds(checkpoints.save_in_background, step + 1, b""))
        checkpoints.wait()
    return {
        "torch's synchronous save": plain,
        "our synchronous save, with hashes": hashed,
        "blocked by the first background save": [first],
        "blocked by a later background save": blocked,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="30 is SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the storage to measure; a temporary one by default")
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    state = trained_state(options.layers)
    print(f"{sum(tensor.nbytes for tensor in state.tensors().values()) / 1e9:.2f} GB of weights and AdamW state")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        medians = {name: median(times) for name, times in measure(UPath(folder), state, options.rounds).items()}
    baseline = medians["torch's synchronous save"]
    for name, taken in medians.items():
        print(f"{name:<40}{taken:6.2f} s{taken / baseline:7.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
