"""A reward model's loss and every gradient, against a plain loop on stock transformers and against TRL's trainer."""

import json

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import RewardConfig, RewardTrainer

from finetune_api.errors import JobError
from finetune_trainer.preparation.records import open_prepared
from support.chat_templates import STYLES
from support.classifiers import loss_and_gradients, save_base, stock_at, stock_reward
from support.data import DataJob
from support.engines import Case
from support.pairs import random_pairs
from support.runs import Killed, TinyJob, kill_at
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

PAIRS = random_pairs([(30, 5, 9), (1, 1, 20), (14, 25, 2), (50, 3, 3), (9, 12, 16)])
for ids, labels in PAIRS[2]:  # These two end in the pad token, which stock transformers skips.
    ids[-1] = labels[-1] = 0
HELD_OUT = random_pairs([(12, 4, 7), (20, 9, 1), (3, 2, 2)], seed=1)
LAYOUTS = {"one": (1, {}), "two": (2, {}), "cp2": (2, {"contextParallel": 2})}
LORA = {"rank": 4, "alpha": 8}
TRAINING = {"objective": "reward", "epochs": 2, "batchSize": 5, "learningRate": 1e-3}


@pytest.mark.parametrize(
    ("family", "layout", "lora"),
    [
        ("llama", "one", None),
        ("llama", "two", LORA),
        ("gpt2", "cp2", None),
        ("mixtral", "two", None),
        ("qwen3_5_text", "one", None),
        ("gemma2", "cp2", LORA),
        ("bloom", "two", LORA),
    ],
)
def test_the_loss_and_every_gradient_match_stock(tmp_path, family, layout, lora):
    """The second step is compared, since at the first LoRA's A has no gradient."""
    ranks, plan = LAYOUTS[layout]
    spec = {"training": TRAINING} | ({"lora": lora} if lora else {})
    record = Case(save_base(tmp_path, family), PAIRS, spec, plan, eval_rows=HELD_OUT).train(ranks)

    model, trained = stock_at(tmp_path, record.weights[1], lora=lora)
    loss, metrics = stock_reward(model, PAIRS)
    assert_matches_stock(record.result(2), loss_and_gradients(loss, trained))
    assert record.steps[1].metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    loss, metrics = stock_reward(model, HELD_OUT)
    assert record.eval_losses[1] == pytest.approx(loss.item(), rel=1e-4)
    assert record.evaluations[1].metrics == pytest.approx(metrics, rel=1e-4, abs=1e-5)
    assert record.runtime.packing == (family != "bloom")
    assert record.runtime.shared_prefixes == (family not in ("qwen3_5_text", "bloom"))


def chats(count):
    def turn(role, text):
        return [{"role": role, "content": text}]

    return [
        {
            "prompt": turn("user", "Hello") + turn("assistant", "Hi") + turn("user", f"What is {number} and {number}?"),
            "chosen": turn("assistant", f"It is {2 * number}."),
            "rejected": turn("assistant", "No" + " no" * number),
        }
        for number in range(count)
    ]


def reward_job(folder, rows, **sections):
    job = TinyJob.create(folder, **sections | {"training": {"objective": "reward"} | sections.get("training", {})})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return job


def test_the_tokens_the_loss_and_the_gradients_are_those_of_trl(tmp_path):
    rows = chats(5)
    job = reward_job(tmp_path, rows)
    examples = open_prepared(job.planned()).train
    pairs = [[(ids.tolist(), labels.tolist()) for ids, labels in example] for example in examples]
    record = Case(job.base, pairs, {"training": TRAINING}).train()

    model, trained = stock_at(job.base, record.weights[0])
    settings = RewardConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, gradient_checkpointing=False)
    tokenizer = AutoTokenizer.from_pretrained(job.base)
    trainer = RewardTrainer(model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    tokenized = list(trainer.train_dataset)
    assert [[row["chosen_ids"], row["rejected_ids"]] for row in tokenized] == [[a, b] for (a, _), (b, _) in pairs]
    loss = trainer.compute_loss(model.train(), trainer.data_collator(tokenized))
    assert_matches_stock(record.result(), loss_and_gradients(loss, trained))
    assert record.steps[0].metrics == pytest.approx(
        {name: trainer._metrics["train"][name][0] for name in ("accuracy", "margin")}, rel=1e-4
    )


@pytest.mark.parametrize("style", ["glm", "reasoning"])
def test_a_pair_has_the_tokens_that_the_served_model_gets(tmp_path, style):
    """A language model would get an end token with the first template, and its reasoning moved with the second."""
    job, (row,) = DataJob(tmp_path, **STYLES[style]), chats(1)
    row["chosen"][0]["content"] = "<think>\nAdd them.\n</think>\n\nIt is 0."
    (pair,) = job.prepare([row], training={"objective": "reward"}).train

    served = AutoTokenizer.from_pretrained(job.model).apply_chat_template
    expected = [served(row["prompt"] + row[side])["input_ids"] for side in ("chosen", "rejected")]
    assert [ids.tolist() for ids, _ in pair] == expected


def test_a_system_prompt_that_the_served_model_would_lose_is_refused(tmp_path):
    job, dataset = DataJob(tmp_path, **STYLES["mistral"]), {"system": "Judge the answer."}
    assert "system" in job.refusal(chats(1), training={"objective": "reward"}, dataset=dataset).message


def test_a_template_may_drop_the_reasoning_of_a_turn_in_the_prompt(tmp_path):
    (row,) = chats(1)
    row["prompt"][1]["content"] = "<think>\nGreet them.\n</think>\n\nHi"
    assert len(DataJob(tmp_path, **STYLES["distilled"]).prepare([row], training={"objective": "reward"}).train) == 1


def test_a_margin_column_needs_consent(tmp_path):
    job = reward_job(tmp_path, [row | {"margin": 0.5} for row in chats(4)])

    with pytest.raises(JobError, match=r"add margin to spec\.dataset\.ignore"):
        job.planned()
    assert len(open_prepared(job.variant("allowed", dataset={"ignore": ["margin"]}).planned()).train) == 4


def test_a_killed_run_resumes_onto_its_curve(tmp_path):
    training = {"maxSteps": 4, "warmupRatio": 0}
    whole = reward_job(tmp_path, chats(14), training=training, lora=LORA, checkpoint={"everySteps": 2})
    killed = whole.variant("killed")
    whole.train()
    with pytest.raises(Killed):
        killed.train(before=kill_at(4))
    killed.train()

    assert killed.curve() == whole.curve()
    torch.testing.assert_close(killed.weights(), whole.weights(), rtol=0, atol=0)
