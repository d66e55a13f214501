"""Chats with images give the loss and the gradients of the model's own processor and class, one example at a time."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from finetune_api.errors import JobError
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.data.sources.model_parts import is_unused
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.packing import images as packed_images
from finetune_trainer.packing.packer import Packer
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.trainer import Trainer
from support.architectures import load_stock
from support.data import jsonl
from support.engines import record_steps, step_was_checked
from support.images import FAMILIES, save_picture, save_vision_model, stock_image_loss, stock_processor, turn
from support.ranks import run_ranks
from support.runs import TinyJob
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

SYSTEM = turn("system", "You look at pictures, and say what is in them.")
ASKED = [SYSTEM, turn("user", None, "What is it?"), turn("assistant", "A cat")]
ROWS = [
    # The first three have the same tokens up to their questions, and two of them the same image.
    {"messages": ASKED, "images": ["a.png"]},
    {"messages": ASKED, "images": ["b.png"]},
    {"messages": [SYSTEM, turn("user", None, "Whose is it?"), turn("assistant", "Mine")], "images": ["a.png"]},
    {
        "messages": [
            *(turn("user", "Is", None, None, "the same?"), turn("assistant", "no")),
            *(turn("user", "And this?", None), turn("assistant", "yes")),
        ],
        "images": ["tall.png", "a.png", "small.png"],
    },
    {"messages": [SYSTEM, turn("user", "What is the time?"), turn("assistant", "Noon")]},
]
SIZES = {"a.png": (24, 16), "b.png": (24, 16), "tall.png": (17, 40), "small.png": (9, 8)}


def train(folder, model_type, ranks, plan=None, lora=None, config=None, **sections):
    """The second step has one image, and so a rank without any. Both steps are compared with stock."""
    save_vision_model(folder / "base", model_type, **config or {})
    for seed, (name, size) in enumerate(SIZES.items()):
        save_picture(folder / name, size, seed)
    steps = [ROWS, [ROWS[0], ROWS[4]]]
    (folder / "rows.jsonl").write_text(jsonl([*steps[0], *steps[1]]))
    training = {"batchSize": len(ROWS), "shuffle": False, "maxGradNorm": 0, "learningRate": 1e-2}
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "rows.jsonl"}, "output": {"uri": "out"}, "training": training}
    assignment = TinyJob.write(folder, "job", spec | sections | ({"lora": lora} if lora else {})).planned(ranks)
    assignment = assignment.model_copy(update={"plan": assignment.plan.model_copy(update=plan)})
    record = run_ranks(ranks, lambda: record_steps(Trainer(assignment, open_prepared(assignment))))[0]

    model, processor = load_stock(folder / "base"), stock_processor(folder / "base")
    for name, weight in model.named_parameters():
        weight.requires_grad_(not is_unused(name, multimodal=True))
    if lora:
        targets = [name.removeprefix("base_model.model.").partition(".lora_")[0] for name in record.weights[0]]
        model = get_peft_model(model, LoraConfig(r=lora["rank"], lora_alpha=32, target_modules=targets))
    for step, rows in enumerate(steps, start=1):
        model.load_state_dict(record.weights[step - 1], strict=False)
        model.zero_grad()
        loss = stock_image_loss(model, processor, rows, folder)
        loss.backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        assert_matches_stock(record.result(step), (loss.item(), gradients))
    assert step_was_checked(record.runtime), record.runtime.notes
    return record.runtime


@pytest.mark.parametrize(
    ("model_type", "ranks", "lora", "plan"),
    [
        ("idefics3", 1, None, {}),
        ("smolvlm", 2, {"rank": 4}, {"shard_size": 2}),
        ("gemma3", 1, {"rank": 4}, {}),
        ("gemma3", 2, None, {"activation_checkpointing": True}),
        ("qwen3_vl", 1, {"rank": 4}, {}),
        ("qwen3_vl_moe", 2, None, {}),
        ("qwen3_5_moe", 1, None, {}),
        ("qwen3_5", 2, {"rank": 4}, {}),
        ("qwen2_vl", 1, None, {}),
        ("qwen2_5_vl", 2, {"rank": 4}, {"shard_size": 2}),
        ("gemma4", 2, None, {"activation_checkpointing": True}),
        ("gemma4_large", 1, None, {}),
        ("mistral3", 1, {"rank": 4}, {}),
        ("mistral3", 2, None, {}),
    ],
    ids=str,
)
def test_each_family_packs_its_images(tmp_path, model_type, ranks, lora, plan):
    runtime = train(tmp_path, model_type, ranks, plan, lora)

    assert (runtime.packing, runtime.shared_prefixes, runtime.notes) == (True, "qwen3_5" not in model_type, [])


def test_an_image_is_split_among_ranks_with_its_positions_and_deeper_features(tmp_path):
    assert train(tmp_path, "qwen3_vl", 2, {"context_parallel": 2}).context_parallel == 2


def test_a_causal_gemma_4_splits_its_images_and_shared_keys_among_ranks(tmp_path):
    assert train(tmp_path, "gemma4", 2, {"context_parallel": 2}, {"rank": 4}).context_parallel == 2


@pytest.mark.parametrize(("model_type", "window"), [("gemma3", 3), ("gemma4_large", 40)])
def test_an_image_beyond_the_window_goes_one_example_at_a_time(tmp_path, model_type, window):
    text = FAMILIES[model_type]["config"]["text_config"] | {"sliding_window": window}
    runtime = train(tmp_path, model_type, 1, config={"text_config": text})

    assert (runtime.packing, "more tokens than its sliding window" in runtime.notes[0]) == (False, True)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4_large"])
def test_context_parallelism_is_refused_in_preparation_where_an_images_tokens_see_each_other(tmp_path, model_type):
    with pytest.raises(JobError, match=r"spec\.runtime\.contextParallel: .* attend to each other"):
        train(tmp_path, model_type, 2, runtime={"contextParallel": 2})


@pytest.mark.parametrize("layers", [None, "all"])
def test_the_start_up_check_finds_images_that_are_bidirectional_in_the_wrong_layers(tmp_path, layers):
    architecture = find_architecture(save_vision_model(tmp_path, "gemma4_large"), CAUSAL_LM, trust_remote_code=False)
    miniature = MiniatureCheck(architecture, (), ImageFamily("gemma4", bidirectional=layers))

    with pytest.raises(CheckFailed, match="is off by"):
        miniature.check(PACKED_ATTENTION, Packer(packing=True))


def test_an_override_that_makes_images_bidirectional_is_planned_for(tmp_path):
    model = {"uri": "base", "configOverrides": {"use_bidirectional_attention": "vision"}}

    with pytest.raises(JobError, match="attend to each other"):
        train(tmp_path, "gemma4", 2, model=model, runtime={"contextParallel": 2})


def test_the_start_up_check_finds_wrong_positions(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_images, "grid_positions", lambda document: torch.arange(len(document)).expand(3, -1))

    with pytest.raises(JobError, match="cannot be packed exactly"):
        train(tmp_path, "qwen3_vl", 1, runtime={"packing": "always"})
