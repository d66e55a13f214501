"""Half precision: what stays in fp32, what needs no FSDP, and what happens when fp16 cannot hold a model."""

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from support.engines import Case
from support.half_precision import HalfPrecisionCase
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import random_rows

ROWS = random_rows([9, 40, 5, 22])
BF16 = {"precision": "bf16"}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 0,
    "head_dim": 16,
}
XGLM = {"ffn_dim": 64, "dropout": 0.0, "attention_dropout": 0.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "lora", "ranks", "plan"),
    [
        ("llama", {}, False, 1, {"keepGathered": True}),
        ("llama", {}, True, 1, {"activationCheckpointing": True}),
        ("glm4_moe", ROUTED, False, 2, {}),
        ("xglm", XGLM, False, 1, {}),  # Its position table is a buffer.
    ],
    ids=str,
)
def test_bf16_matches_stock(tmp_path, family, settings, lora, ranks, plan):
    _, too_far = HalfPrecisionCase(save_tiny_model(tmp_path, family, **settings), lora, plan).compare(ranks)

    assert too_far == {}


@pytest.mark.parametrize(("spec", "ranks"), [({}, 1), ({}, 2), ({"lora": {}}, 2)], ids=str)
def test_every_weight_computes_in_the_type_that_stock_gives_it(tmp_path, spec, ranks):
    case = Case(save_tiny_model(tmp_path, "glm4_moe", **ROUTED), ROWS, spec, BF16)

    def weights_in_the_forward_pass():
        trainer, seen = case.trainer(), {}
        for path, module in trainer.engine.model.named_modules():
            path = path.removeprefix("base_model.model.")
            if path.endswith(("mlp.gate", "input_layernorm")):
                module.register_forward_pre_hook(
                    lambda module, _, path=path: seen.update({f"{path}.weight": module.weight.detach().clone()})
                )
        trainer.step(1)
        return seen

    seen = run_ranks(ranks, weights_in_the_forward_pass)[0]

    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    assert {weight.dtype for weight in seen.values()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(seen, {name: stock[name] for name in seen}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spec", "ranks", "plan", "units", "sharded"),
    [
        ({"lora": {}}, 1, {}, 0, set()),
        ({}, 1, {"keepGathered": True}, 0, set()),
        ({}, 1, {}, 2, {"trained"}),
        ({"lora": {}}, 2, {"shardSize": 1}, 0, {"trained"}),
        ({"lora": {}}, 2, {}, 2, {"trained", "frozen"}),
    ],
)
def test_fsdp_holds_only_what_has_to_be_gathered(tmp_path, spec, ranks, plan, units, sharded):
    case = Case(save_tiny_model(tmp_path), ROWS, spec, BF16 | plan)

    def look():
        model = case.engine().model
        held = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
        block_units = sum(isinstance(module, FSDPModule) for module in model.modules())
        return block_units, {"trained" if weight.requires_grad else "frozen" for weight in held}

    assert run_ranks(ranks, look)[0] == (units, sharded)


def test_weights_that_stay_gathered_are_gathered_once_in_the_evaluation_before_step_1(tmp_path, monkeypatch):
    gather, calls = _fsdp_param_group.foreach_all_gather, []
    monkeypatch.setattr(_fsdp_param_group, "foreach_all_gather", lambda *own: calls.append(1) or gather(*own))
    plan = {"keepGathered": True, "microBatchTokens": 16}
    case = Case(save_tiny_model(tmp_path), ROWS, plan=plan, eval_rows=random_rows([15] * 6))

    def count():
        trainer = case.trainer()
        calls.clear()
        trainer.evaluate(0)
        return len(calls)

    assert run_ranks(2, count) == [3, 3]  # The two blocks and the root.


@pytest.mark.parametrize("held_out", [None, ROWS], ids=["step", "evaluation"])
def test_a_model_that_fp16_cannot_hold_names_the_precision(tmp_path, held_out):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)

    with pytest.raises(JobError, match="fp16 cannot hold") as raised:
        Case(tmp_path, ROWS, plan={"precision": "fp16"}, eval_rows=held_out).train()

    assert (raised.value.reason, raised.value.field) == (Reason.NON_FINITE_LOSS, "spec.runtime.precision")
    assert Case(tmp_path, ROWS).train().steps[0].grad_norm > 0
