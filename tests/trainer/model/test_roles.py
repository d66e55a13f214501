"""A frozen model goes through the same loader and transforms as the one that is tuned."""

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from finetune_api.plan import Plan
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import join_ranks
from finetune_trainer.checks.loaded_weights import verify_loaded_weights
from finetune_trainer.kernels.attention.segmentwise import sdpa
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.roles import Frozen
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.records import job_spec
from support.stock import random_rows

ROWS_OF_RANK = [random_rows([19, 34, 25], seed=rank) for rank in range(2)]


def frozen_logprobs(folder, precision, shard_size):
    layout = {"nodes": 1, "processesPerNode": 2, "contextParallel": 1, "shardSize": shard_size, "microBatchTokens": 128}
    plan = Plan.model_validate(
        layout | {"vendor": "cpu", "attention": "sdpa", "precision": precision, "activationCheckpointing": False}
    )
    mesh, spec = join_ranks(plan, on_cpu=True), job_spec()
    settings = BuildSettings(spec.model, Frozen(), spec.runtime, plan, mesh, PACKED_ATTENTION, sdpa, LogitTransform())
    build = build_model(find_architecture(folder, CAUSAL_LM, trust_remote_code=False), folder, settings)
    verify_loaded_weights(build, folder)

    parameters = list(build.fsdp_root.parameters())
    assert {(weight.requires_grad, weight.dtype) for weight in parameters} == {(False, DTYPES[precision])}
    assert not build.compute_copies.dtypes
    held = sum((weight.to_local() if isinstance(weight, DTensor) else weight).numel() for weight in parameters)
    assert held == sum(weight.numel() for weight in parameters) / shard_size
    assert isinstance(build.fsdp_root, FSDPModule) == (shard_size > 1)

    examples = [[next_token_document(np.array(ids), np.array(labels))] for ids, labels in ROWS_OF_RANK[mesh.data.rank]]
    micro_batch = Packer().micro_batch(examples, 1)
    assert len(micro_batch.packs) == 1
    logprobs = build.fsdp_root(CAUSAL_LM.packed_forward(build.fsdp_root, micro_batch, torch.ones(())).token_logprobs)
    assert not logprobs.requires_grad
    return logprobs


@torch.no_grad()
def stock_logprobs(folder, dtype):
    model, logprobs = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), []
    for ids, labels in (row for rows in ROWS_OF_RANK for row in rows):
        logits, targets = model(input_ids=torch.tensor([ids])).logits[0, :-1].float(), torch.tensor(labels[1:])
        logprobs.append(-torch.nn.functional.cross_entropy(logits, targets, reduction="none")[targets != -100])
    return torch.cat(logprobs)


@pytest.mark.parametrize(("precision", "shard_size"), [("fp32", 2), ("bf16", 2), ("bf16", 1)])
def test_a_frozen_model_gives_stocks_outputs_and_holds_nothing_for_training(tmp_path, precision, shard_size):
    folder = save_tiny_model(tmp_path, attention_dropout=0.5)

    found = torch.cat(run_ranks(2, frozen_logprobs, folder, precision, shard_size))

    reference = stock_logprobs(folder, torch.float32)
    if precision == "fp32":
        torch.testing.assert_close(found, reference, rtol=1e-4, atol=0)
    else:
        assert (found - reference).norm() <= 2 * (stock_logprobs(folder, torch.bfloat16) - reference).norm()


def test_inference_restores_the_mode_that_the_model_had(tmp_path):
    case = Case(save_tiny_model(tmp_path), ROWS_OF_RANK[0])

    def modes_after_inference():
        engine, modes = case.engine(), {}
        root = engine._accumulator._build.fsdp_root
        for is_training in (True, False):
            root.train(is_training)
            engine.token_logprobs([next_token_document(*case.rows[0])])
            modes[is_training] = {module.training for module in root.modules()}
        return modes

    assert run_ranks(1, modes_after_inference) == [{True: {True}, False: {False}}]
