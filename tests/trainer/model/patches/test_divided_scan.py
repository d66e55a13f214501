"""Recurrent layers that context parallelism divides by heads match stock transformers."""

from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from finetune_api.errors import JobError
from finetune_api.recurrent_heads import rank_heads
from finetune_trainer.attention.function import AttentionContext, use_attention_context
from finetune_trainer.base.comparison import randomize
from finetune_trainer.model.patches import recurrent_state
from finetune_trainer.model.patches.head_exchange import HeadExchange
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packs import shard_documents
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, differences, random_rows, stock_step, with_random_adapters

LENGTHS = [2, 37, 5, 16, 1]
ROWS = random_rows([2, 41, 5, 16])
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 12, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA = _HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
LAYERS = [
    ("nemotron_h", {"mamba_num_heads": 8, "n_groups": 4}),
    ("nemotron_h", {"mamba_num_heads": 6, "n_groups": 3, "use_conv_bias": False}),
    ("nemotron_h", {"mamba_num_heads": 2, "n_groups": 2}),
    ("bamba", _MAMBA | {"mamba_n_groups": 2}),
    ("granitemoehybrid", _MAMBA | _HYBRID | {"mamba_n_groups": 1, "num_local_experts": 2}),
    ("falcon_h1", _MAMBA | {"mamba_d_ssm": 40, "mamba_n_heads": 5, "mamba_rms_norm": True, "ssm_in_multiplier": 0.5}),
    ("falcon_h1", _MAMBA | {"mamba_d_ssm": 96, "mamba_rms_norm": False}),
    ("qwen3_5_text", {}),
    ("qwen3_next", _DELTA | {"linear_num_key_heads": 3, "num_experts": 2, "num_experts_per_tok": 1}),
    ("olmo_hybrid", _DELTA | {"linear_num_key_heads": 6}),
]


@pytest.mark.parametrize(
    ("heads", "groups", "ranks", "expected"),
    [
        (128, 8, 8, (16, 1)),
        (128, 8, 32, (4, 1)),
        (128, 8, 3, (48, 3)),
        (128, 8, 24, (8, 1)),
        (128, 1, 3, (43, 1)),
        (48, 16, 32, (3, 1)),
        (2, 2, 8, (1, 1)),
    ],
)
def test_a_rank_takes_whole_groups_or_a_part_of_one(heads, groups, ranks, expected):
    assert rank_heads(heads, groups, ranks) == expected


def _result(layer, hidden, loss):
    weights = dict(layer.named_parameters()) | {"input": hidden}
    return loss.detach(), dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))


def _compare(layer, group):
    """Returns how the divided layer differs from stock, and the numbers of heads that its scans got."""
    hidden, direction = (torch.randn(1, sum(LENGTHS), 48, generator=torch.manual_seed(seed)) for seed in (0, 1))
    hidden.requires_grad_()
    alone = torch.cat([layer(own) for own in hidden.split(LENGTHS, dim=1)], dim=1)
    expected = _result(layer, hidden, (alone * direction).sum())

    pack = shard_documents([next_token_document([0] * length, [0] * length) for length in LENGTHS], group, causal=True)
    tokens = len(pack.tokens)
    is_real = torch.isin(torch.arange(tokens) + group.rank() * tokens, pack.pack_indices)
    source = import_module(type(layer).__module__)
    name = "mamba2_chunk_scan" if hasattr(layer, "D") else "torch_chunk_gated_delta_rule"
    scan, heads = getattr(source, name), set()

    def counted(*tensors, **options):
        heads.add(tensors[0 if hasattr(layer, "D") else 2].size(2))
        return scan(*tensors, **options)

    with pytest.MonkeyPatch.context() as patch, use_attention_context(AttentionContext(pack, kernel=None)):
        patch.setattr(source, name, counted)
        output = layer(hidden[:, pack.source_indices])
        loss, gradients = _result(layer, hidden, (output * direction[:, pack.source_indices])[:, is_real].sum())
    for tensor in (loss, *gradients.values()):
        dist.all_reduce(tensor, group=group)
    return differences((loss, gradients), expected), heads


def test_every_kind_of_layer_matches_stock_at_degrees_that_do_and_do_not_divide_its_heads():
    layers = [recurrent_state.recurrent_layers(tiny_model(family, **fields))[0].train() for family, fields in LAYERS]
    for layer in layers:
        randomize(layer)
        recurrent_state.apply(layer)

    def compare_all():
        groups = {degree: dist.new_group(list(range(degree))) for degree in (2, 3, 4)}
        own = {degree: group for degree, group in groups.items() if dist.get_rank() < degree}
        return {degree: [_compare(layer, group) for layer in layers] for degree, group in own.items()}

    results = run_ranks(4, compare_all)[0]

    assert [wrong for compared in results.values() for wrong, _ in compared if wrong] == []
    assert {degree: [count for _, (count,) in compared] for degree, compared in results.items()} == {
        2: [4, 4, 1, 6, 6, 3, 6, 2, 4, 3],
        3: [4, 2, 1, 6, 4, 2, 4, 2, 2, 2],
        4: [2, 2, 1, 3, 3, 2, 3, 1, 2, 2],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "recompute"), [("nemotron_h", 4, False), ("qwen3_5_text", 2, True)])
def test_lora_on_a_divided_layers_projections(tmp_path, family, ranks, recompute):
    lora = {"rank": 4, "alpha": 8}
    model, adapters = with_random_adapters(tiny_model(family), **lora)
    plan = {"contextParallel": ranks, "activationCheckpointing": recompute}

    record = Case(save_tiny_model(tmp_path, family), ROWS, {"lora": lora}, plan, adapters=adapters).train(ranks)

    assert any("in_proj" in name for name in record.gradients[0])
    assert_matches_stock(record.result(), stock_step(model, ROWS))


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_5_text"])
def test_the_start_up_check_refuses_ranks_that_take_each_others_weights(tmp_path, monkeypatch, family):
    def of_first_rank(exchange, parts):
        return torch.cat([exchange._by_rank(part)[0] for part in parts], dim=-1)

    monkeypatch.setattr(HeadExchange, "own_weights", of_first_rank)

    with pytest.raises(JobError, match="Context parallelism is not exact for this model"):
        Case(save_tiny_model(tmp_path, family), ROWS, plan={"contextParallel": 2}).train(2)
