"""dataset.trainOn."""

import pytest
from datasets import Dataset
from pydantic import ValidationError
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from finetune_trainer.data.examples import IGNORED
from support.chat_templates import STYLES
from support.data import DataJob, chat, marked, trained
from support.images import save_picture, save_vision_model, turn
from support.models import tiny_model

ALL, LAST = {"trainOn": "all"}, {"trainOn": "last"}
TWO_TURNS = chat("user: A", "assistant: B", "user: C", "assistant: D")
QUESTION, ANSWER, NEXT, FINAL = TWO_TURNS["messages"]


def trl_batches(job, rows, **settings):
    trainer = SFTTrainer(
        tiny_model(),
        SFTConfig(str(job.folder / "trl"), use_cpu=True, bf16=False, report_to=[], **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job.model),
    )
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    return [(batch["input_ids"][0].tolist(), batch["labels"][0, 1:].tolist()) for batch in batches]


def sequences(prepared):
    return [(ids.tolist(), labels[1:].tolist()) for ((ids, labels),) in prepared.train]


@pytest.mark.parametrize("style", ["chatml", "llama3", "gemma", "reasoning"])
def test_all_gives_trls_tokens_and_labels(tmp_path, style):
    job = DataJob(tmp_path, **STYLES[style])
    rows = [TWO_TURNS, chat("user: A", "assistant: B", "user: Thanks")]
    prepared = job.prepare(rows, dataset=ALL)

    assert sequences(prepared) == trl_batches(job, rows)
    assert not prepared.facts.data.warnings


def test_all_includes_the_answers_in_a_prompt_column(job):
    rows = [{"prompt": [QUESTION, ANSWER, NEXT], "completion": [FINAL]}]

    assert sequences(job.prepare(rows, dataset=ALL)) == trl_batches(job, rows, completion_only_loss=False)


def test_last_gives_trls_labels_for_the_last_answer_as_a_completion(tmp_path):
    job = DataJob(tmp_path, **STYLES["mistral"])
    as_completion = {"prompt": [QUESTION, ANSWER, NEXT], "completion": [FINAL]}

    assert sequences(job.prepare([TWO_TURNS], dataset=LAST)) == trl_batches(job, [as_completion])


def test_where_a_template_rewrites_earlier_turns_a_chat_stays_one_example(tmp_path):
    job = DataJob(tmp_path, **STYLES["reasoning"])
    rows = [chat(QUESTION, ANSWER | {"reasoning_content": "Early"}, NEXT, FINAL | {"reasoning_content": "Late"})]

    assert len(job.prepare(rows).train) == 2
    assert trained(job.prepare(rows, dataset=LAST)) == ["<think>Late</think>D<|im_end|>"]
    (text,) = marked(job.prepare_without(["reasoning"], rows, dataset=ALL))
    assert "Early" not in text


def test_a_rows_own_marks_narrow_last_and_contradict_all(job):
    rows = [chat(QUESTION, ANSWER, NEXT, FINAL | {"weight": 0}), chat(QUESTION, ANSWER | {"weight": 0}, NEXT, FINAL)]
    prepared, error = job.prepare(rows, dataset=LAST), job.refusal(rows, dataset=ALL)

    assert (trained(prepared), prepared.facts.data.dropped) == (["D<|im_end|>"], 1)
    assert (error.field, error.message.partition(":")[0]) == ("spec.dataset.trainOn", "rows.jsonl, line 1")


def test_all_still_teaches_to_stop_if_the_template_writes_no_end_token(job):
    model = {"chatTemplate": "{% for m in messages %}{{ m.content }};{% endfor %}"}

    assert marked(job.prepare([chat(QUESTION, ANSWER)], model=model, dataset=ALL)) == ["«A;B;<|im_end|>»"]
    assert job.refusal([TWO_TURNS], model=model, dataset=ALL).field == "spec.dataset.trainOn"


def test_graders_get_the_same_prompt_whatever_is_trained(job):
    templated = {"prompt": "<|im_start|>user\nE<|im_end|>\n<|im_start|>assistant\n", "completion": "F"}
    sections = {"training": {"maxSteps": 0}, "graders": [{"builtin": "exact-match"}]}

    for row in (TWO_TURNS, templated):
        usual, *others = (job.prepare([row], dataset=own, **sections).held_out_rows for own in ({}, ALL, LAST))
        assert others == [usual, usual]


def test_all_leaves_out_only_the_places_of_an_images_features(job):
    job.model = save_vision_model(job.folder / "vision", "qwen3_vl")
    save_picture(job.folder / "a.png")
    row = {"messages": [turn("user", None, "What is it?"), turn("assistant", "A cat")], "images": ["a.png"]}
    (((ids, labels),),) = job.prepare([row], dataset=ALL).train

    is_image = ids == AutoTokenizer.from_pretrained(job.model).convert_tokens_to_ids("<|image_pad|>")
    assert is_image.any()
    assert ((labels == IGNORED) == is_image).all()


def test_rows_to_which_it_cannot_apply_are_refused(job):
    text, tokens = [{"text": "Plain words"}], [{"input_ids": [5, 6, 7]}]

    assert job.prepare(text, dataset=ALL).data_hash == job.prepare(text).data_hash
    for rows, dataset in ((text, LAST), (tokens, LAST), (tokens, ALL)):
        assert job.refusal(rows, dataset=dataset).field == "spec.dataset.trainOn"


@pytest.mark.parametrize("objective", ["masked-lm", "dpo", "reward", "classification", "grpo", "distillation"])
def test_objectives_to_which_it_cannot_apply_are_refused(job, objective):
    sections = {"training": {"objective": objective}, "dataset": ALL}
    if objective == "grpo":
        sections["graders"] = [{"builtin": "exact-match"}]
    if objective == "distillation":
        sections["teacher"] = {"uri": str(job.model)}
        assert marked(job.prepare([TWO_TURNS], **sections))[0].startswith("«<|im_start|>user")
        sections["training"]["distillation"] = {"onPolicy": True}

    with pytest.raises(ValidationError, match="trainOn applies only"):
        job.assignment(**sections)
