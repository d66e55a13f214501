"""The doctor's checks that train. Each is collective, and returns a description or raises CheckFailed."""

import gc
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from finetune_api.assignment import Assignment
from finetune_trainer.base.comparison import TOLERANCES, CheckFailed
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.checks.startup import TrainingSetup, verify
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.heads.language import StockForward
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.patches import recurrent_kernels, recurrent_state
from finetune_trainer.model.transforms.lora import lora_config
from finetune_trainer.monitoring.utilization import peak_flops, peak_memory
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.ownership import acquire_output
from finetune_trainer.output.tensors import trainable_parameters
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.accumulation import accumulate_gradients
from finetune_trainer.training.engine import Engine
from finetune_trainer.training.trainer import Trainer

_HYBRIDS = ("nemotron_h", "qwen3_5_text")
_SAVED_STEP = 2
_WARM_UP_STEPS = 2
_RESUME_TOLERANCE = 1e-3
"""The allowed relative difference in loss after a resume.

It is not zero, because a GPU sums some gradients in no fixed order. Losing AdamW's state changes the loss by several
percent.
"""


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    mfu: float | None
    peak_memory_bytes: int
    description: str


def check_steps(job: Assignment) -> str:
    """Compares training with a plain fp32 loop of stock transformers, PEFT and AdamW on the CPU."""
    assert job.plan is not None
    prepared = open_prepared(job)
    trainer = Trainer(job, prepared)
    engine = trainer.engine
    stock = _stock_model(job, prepared, engine)
    optimizer = torch.optim.AdamW(trainable_parameters(stock).values(), weight_decay=0)
    examples = [[next_token_document(*sequence)] for (sequence,) in prepared.train]
    losses, expected_losses, norm_errors = [], [], []
    for step in range(1, trainer.source.total_steps + 1):
        result = trainer.step(step)
        loss = -StockForward(stock, examples).token_logprobs().mean()
        loss.backward()
        norm = float(torch.nn.utils.clip_grad_norm_(stock.parameters(), job.spec.training.max_grad_norm))
        optimizer.param_groups[0]["lr"] = result.learning_rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(result.loss)
        expected_losses.append(loss.item())
        norm_errors.append(abs(result.grad_norm / norm - 1))

    # Any random model starts at about the same loss, so errors are measured against how far it falls.
    fall = expected_losses[0] - expected_losses[-1]
    loss_errors = [abs(own - expected) / fall for own, expected in zip(losses, expected_losses, strict=True)]
    worst = max(loss_errors + norm_errors)
    detail = f"loss {losses[0]:.3f} to {losses[-1]:.3f}, within {worst:.2%} of stock transformers; {_what_ran(engine)}"
    if not worst <= TOLERANCES[DTYPES[job.plan.base_precision]]:
        raise CheckFailed(detail)
    return detail


def check_resume(job: Assignment) -> str:
    """Saves in the background while training continues, and then takes the same steps again from the checkpoint."""
    prepared = open_prepared(job)
    first = Trainer(job, prepared)
    output = resolve(job.spec.output.uri, job)
    attempt = first.engine.mesh.world.broadcast(
        acquire_output(output, job) if first.engine.mesh.world.rank == 0 else None
    )
    assert attempt is not None

    def checkpointer_of(engine: Engine) -> Checkpointer:
        state = TrainingState(engine.model, engine.optimizer)
        return Checkpointer(attempt, job.spec.checkpoint, state, engine.scaler, on_commit=lambda _: None)

    later_steps = range(_SAVED_STEP + 1, first.source.total_steps + 1)
    for step in range(1, _SAVED_STEP + 1):
        first.step(step)
    checkpointer = checkpointer_of(first.engine)
    checkpointer.save_in_background(_SAVED_STEP, metrics=b"")
    expected = [first.step(step).loss for step in later_steps][-1]
    checkpointer.wait()

    second = Trainer(job, prepared)
    checkpointer_of(second.engine).restore()
    resumed = [second.step(step).loss for step in later_steps][-1]
    detail = f"the last loss is {resumed:.5f} after resuming from step {_SAVED_STEP}, and {expected:.5f} without"
    if not abs(resumed / expected - 1) <= _RESUME_TOLERANCE:
        raise CheckFailed(detail)
    return detail


def check_recurrent_kernels(job: Assignment, mesh: Mesh) -> str | None:
    """Runs the start-up check on a Mamba hybrid and a linear-attention hybrid.

    Returns None if no recurrent kernel is installed for this device.
    """
    if not recurrent_kernels.are_in_use(mesh.device) or recurrent_kernels.are_unsupported_on(mesh.device):
        return None
    assert job.plan is not None
    facts, notes = open_prepared(job).facts, []
    for model_type in _HYBRIDS:
        config = AutoConfig.for_model(model_type)
        architecture = Architecture(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, CAUSAL_LM)
        with torch.device("meta"):
            layers = recurrent_state.recurrent_layers(architecture.build("eager"))
        for package, cause in recurrent_kernels.import_failures(layers).items():
            raise CheckFailed(f"{package} is installed but cannot be imported: {cause}")
        objective = find_objective(job.spec.training)(job.spec.training, config, None)
        setup = TrainingSetup(job.spec, job.plan, mesh, facts, architecture, objective, [], has_shared_prefixes=False)
        notes += verify(setup, accumulate_gradients).notes
        if not recurrent_kernels.are_in_use(mesh.device):
            raise CheckFailed(f"{model_type}: {' '.join(notes)}")
    return " ".join([f"a step of {' and of '.join(_HYBRIDS)} matches stock on the CPU.", *notes])


def measure_speed(job: Assignment) -> Speed:
    assert job.plan is not None
    gc.collect()  # The engines of earlier checks must not count towards the peak.
    prepared = open_prepared(job)
    trainer = Trainer(job, prepared)
    engine = trainer.engine
    if engine.device.type != "cpu":
        torch.cuda.reset_peak_memory_stats()
    durations = []
    for step in range(1, trainer.source.total_steps + 1):
        started = time.perf_counter()
        result = trainer.step(step)
        durations.append(time.perf_counter() - started)
    seconds = statistics.median(durations[_WARM_UP_STEPS:])
    peak = peak_flops(job.plan, engine.device)
    model = prepared.facts.model
    return Speed(
        tokens_per_second=result.tokens / seconds,
        mfu=result.flops / seconds / peak if peak else None,
        peak_memory_bytes=peak_memory(),
        description=f"LoRA on {model.layers} Llama blocks of width {model.hidden_size:,}, "
        f"{result.tokens:,} tokens a step; {_what_ran(engine)}",
    )


def _stock_model(job: Assignment, prepared: Prepared, engine: Engine) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        prepared.model_dir, attn_implementation="eager", dtype=torch.float32, use_kernels=False
    )
    if job.spec.lora is not None:
        model = get_peft_model(model, lora_config(model, job.spec.lora, [], causal=True))
        adapters = {name: gathered(weight) for name, weight in trainable_parameters(engine.model).items()}
        model.load_state_dict(adapters, strict=False)
    return model.train()


def _what_ran(engine: Engine) -> str:
    return f"{engine.runtime.attention}, with fused {', '.join(engine.runtime.fused_layers) or 'nothing'}"
