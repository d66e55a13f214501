"""Loss and every gradient match stock transformers, however the work is laid out."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from support.engines import Case
from support.greedy import held_out_rows, stock_accuracies
from support.models import save_tiny_model, tiny_model
from support.stock import assert_matches_stock, random_rows, stock_loss, stock_step, with_random_adapters

LENGTHS = [2, 97, 5, 31, 3, 60, 17]
ONE_TOKEN_ANSWER = (list(range(5, 45)), [-100] * 39 + [44])
ROWS = [*random_rows(LENGTHS), ONE_TOKEN_ANSWER]
LORA = {"lora": {"rank": 4, "alpha": 8}, "training": {"epochs": 2}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def llama(tmp_path):
    return save_tiny_model(tmp_path)


@pytest.mark.parametrize(
    ("ranks", "plan"),
    [
        (1, {}),
        (2, {}),
        (1, {"activationCheckpointing": True, "attention": "eager"}),
        slow(2, {"keepGathered": True}),
        slow(2, {"shardSize": 1}),
        slow(2, {"shardSize": 1, "keepGathered": True}),
        slow(4, {"shardSize": 2}),
        slow(3, {"activationCheckpointing": True}),
        slow(2, {"contextParallel": 2, "activationCheckpointing": True}),
        slow(4, {"contextParallel": 4, "shardSize": 2, "keepGathered": True}),
    ],
    ids=str,
)
def test_very_unequal_lengths(llama, ranks, plan):
    record = Case(llama, ROWS, plan=plan, eval_rows=held_out_rows()).train(ranks)

    assert record.runtime.packing
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))
    assert record.eval_losses[0] == pytest.approx(stock_loss(tiny_model(), held_out_rows()).item(), rel=1e-5)
    assert record.evaluations[0].metrics == pytest.approx(stock_accuracies(tiny_model(), held_out_rows()))
    assert record.steps[0].tokens == sum(len(ids) for ids, _ in ROWS)
    assert record.steps[0].trained_tokens == sum(label != -100 for _, labels in ROWS for label in labels[1:])


@pytest.mark.parametrize(
    ("family", "ranks", "plan"),
    [("llama", 1, {}), slow("llama", 2, {"contextParallel": 2}), slow("nemotron_h", 2, {"contextParallel": 2})],
    ids=str,
)
def test_only_some_blocks_recomputed(tmp_path, family, ranks, plan):
    plan = plan | {"activationCheckpointing": True, "recomputedPercent": 50}
    record = Case(save_tiny_model(tmp_path, family), ROWS, plan=plan).train(ranks)

    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_short_last_step_with_fewer_examples_than_ranks(llama, ranks):
    record = Case(llama, ROWS, {"training": {"batchSize": 7}}).train(ranks)

    model = tiny_model()
    model.load_state_dict(record.weights[1], strict=False)
    assert len(record.steps) == 2
    assert_matches_stock(record.result(2), stock_step(model, ROWS[7:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "ranks", "context"),
    # benchmarks/architectures.py has every family at degree 2.
    [
        *(("llama", 4, 2), ("mistral", 4, 4), ("gemma2", 3, 3)),
        *(("mixtral", 4, 2), ("nemotron_h", 2, 2), ("nemotron_h", 3, 3)),
    ],
)
def test_context_parallelism(tmp_path, family, ranks, context):
    plan = {"contextParallel": context, "microBatchTokens": 32}
    record = Case(save_tiny_model(tmp_path, family), ROWS, plan=plan, eval_rows=held_out_rows(family)).train(ranks)

    assert record.runtime.packing
    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))
    assert record.evaluations[0].metrics == pytest.approx(stock_accuracies(tiny_model(family), held_out_rows(family)))


@pytest.mark.parametrize("runtime", [{"packing": "never"}, {}], ids=["one at a time", "shared prompts"])
def test_exact_match_is_that_of_greedy_decoding_when_prompts_repeat(llama, runtime):
    rows = held_out_rows(prompt_lengths=(70,) * 5 + (90,))
    evaluation = Case(llama, ROWS[:2], {"runtime": runtime}, eval_rows=rows).train().evaluations[0]

    assert evaluation.metrics == pytest.approx(stock_accuracies(tiny_model(), rows))
    assert evaluation.metrics["exactMatch"] == 3 / 6
    losses = sorted((stock_loss(tiny_model(), [row]).item() for row in rows[1::2]), reverse=True)
    assert [miss.loss for miss in evaluation.worst] == pytest.approx(losses, rel=1e-4)
    assert all(miss.document.tokens.tolist() == list(rows[miss.document.example][0]) for miss in evaluation.worst)


def test_a_rank_whose_shard_has_no_trained_token(llama):
    record = Case(llama, [ONE_TOKEN_ANSWER], plan={"contextParallel": 2}).train(2)

    assert_matches_stock(record.result(), stock_step(tiny_model(), [ONE_TOKEN_ANSWER]))


@pytest.mark.parametrize(("ranks", "plan"), [(1, {}), slow(2, {"contextParallel": 2})], ids=str)
def test_packing_can_be_switched_off(llama, ranks, plan):
    record = Case(llama, ROWS, {"runtime": {"packing": "never"}}, plan).train(ranks)

    assert not record.runtime.packing
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


@pytest.mark.parametrize(
    ("family", "ranks", "plan"),
    [
        ("llama", 1, {}),
        ("llama", 2, {}),
        slow("llama", 2, {"contextParallel": 2, "activationCheckpointing": True}),
        slow("llama", 2, {"shardSize": 1}),
        slow("gpt2", 2, {}),
        slow("mixtral", 2, {}),
    ],
    ids=str,
)
def test_lora(tmp_path, family, ranks, plan):
    record = Case(save_tiny_model(tmp_path, family), ROWS, LORA, plan).train(ranks)

    targets = "all-linear" if family != "mixtral" else ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, fan_in_fan_out=family == "gpt2")
    model = get_peft_model(tiny_model(family), config)
    # The second step, because half the gradients are zero while B is.
    model.load_state_dict(record.weights[1], strict=False)
    assert_matches_stock(record.result(2), stock_step(model, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "adapted", "left_alone"),
    [
        ("llama4_text", {}, "q_proj", "router"),
        ("phimoe", {"num_local_experts": 4, "router_jitter_noise": 0.0}, "q_proj", "router"),
        ("falcon", {}, "query_key_value", "lm_head"),
    ],
)
def test_lora_adapts_a_subclass_of_linear_only_if_it_is_a_plain_one(tmp_path, family, settings, adapted, left_alone):
    model, adapters = with_random_adapters(tiny_model(family, **settings), **LORA["lora"])

    record = Case(save_tiny_model(tmp_path, family, **settings), ROWS, LORA, adapters=adapters).train()

    assert any(adapted in name for name in record.gradients[0])
    assert not any(left_alone in name for name in record.gradients[0])
    assert_matches_stock(record.result(), stock_step(model, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "plan", "tied"), [(1, {}, True), (2, {}, True), (2, {}, False), (2, {"shardSize": 1}, False)], ids=str
)
def test_lora_also_trains_the_rows_of_new_tokens(tmp_path, ranks, plan, tied):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=tied)
    record = Case(folder, ROWS, LORA, plan, new_token_ids=[7, 44]).train(ranks)

    tables = {table: [7, 44] for table in (["embed_tokens"] if tied else ["embed_tokens", "lm_head"])}
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", trainable_token_indices=tables)
    model = get_peft_model(tiny_model(tie_word_embeddings=tied), config)
    assert record.steps[0].loss == pytest.approx(stock_loss(model, ROWS).item(), rel=1e-5)
    model.load_state_dict(record.weights[1], strict=False)
    assert_matches_stock(record.result(2), stock_step(model, ROWS))


@pytest.mark.slow
def test_lora_starts_from_the_same_values_in_every_layout(llama):
    one, three = (Case(llama, ROWS, LORA).train(ranks).weights[0] for ranks in (1, 3))

    torch.testing.assert_close(one, three, rtol=0, atol=0)
    assert all(value.any() == ("lora_A" in name) for name, value in one.items())


@pytest.mark.parametrize(
    ("family", "ranks", "plan"),
    [
        ("llama", 1, {}),
        slow("llama", 2, {"activationCheckpointing": True}),
        slow("mistral", 1, {}),
        slow("gemma2", 1, {}),
        slow("gemma2", 2, {"contextParallel": 2, "activationCheckpointing": True}),
        slow("llama", 4, {"contextParallel": 4}),
    ],
    ids=str,
)
def test_shared_prefixes(tmp_path, family, ranks, plan):
    # Under context parallelism, a prefix is shared only if it is at least half of its row.
    (first, _), (second, _) = random_rows([70 if "contextParallel" in plan else 30, 24], seed=1)
    rows = [(prefix + ids, [-100] * len(prefix) + labels) for prefix in (first, second) for ids, labels in ROWS[2:6]]
    # A duplicate, a row that is another's prefix, and prefixes that carry a loss themselves.
    rows += [rows[0], (first, first), ([*first, 9], [*first, 9]), (first[:12] + second, first[:12] + second)]
    folder = save_tiny_model(tmp_path, family)
    apart = Case(folder, rows, {"runtime": {"packing": "never"}})

    record = Case(folder, rows, plan=plan | {"microBatchTokens": 128}).train(ranks)

    assert record.runtime.shared_prefixes
    assert record.steps[0].flops < 0.8 * apart.train().steps[0].flops
    assert_matches_stock(record.result(), stock_step(tiny_model(family), rows))
