"""The examples of a job that only evaluates."""

from upath import UPath

from finetune_trainer.data.build import build_examples
from finetune_trainer.data.dataset import find_dataset
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.trained_prompts import read_trained_prompts
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.objectives.causal_lm import CausalLmEncoder
from finetune_trainer.preparation.records import open_prepared
from support.data import jsonl, marked, pairs, warned

NO_STEPS = {"maxSteps": 0}


def test_every_row_is_held_out_once_and_no_cached_examples_are_shared_with_a_job_that_trains(job):
    dataset = {"uri": None, "mix": [{"uri": "pvc://data/rows.jsonl", "repeat": 2.5}]}
    training = job.prepare(pairs(4), dataset=dataset)
    prepared = job.prepare(dataset=dataset, training=NO_STEPS)

    assert (len(prepared.train), prepared.facts.data.examples, prepared.facts.data.warnings) == (0, 0, [])
    assert marked(prepared, prepared.eval) == marked(training)[:4]
    assert len(open_prepared(job.assignment(dataset=dataset)).train) == 10


def test_with_a_fraction_the_split_is_that_of_a_job_with_steps_but_no_prompt_counts_as_trained(job):
    training = job.prepare(pairs(20), dataset={"evalFraction": 0.25}, output={"select": "best"})
    prepared = job.prepare(dataset={"evalFraction": 0.25}, training=NO_STEPS)

    assert (prepared.data_hash, len(prepared.eval)) == (training.data_hash, 5)
    assert [len(read_trained_prompts(own.prompts_file.parent).own) for own in (training, prepared)] == [15, 0]


def test_rows_that_the_model_was_trained_on_are_evaluated_and_counted(job):
    (job.model / "prompts.npz").write_bytes(job.prepare(pairs(3)).prompts_file.read_bytes())
    (job.model / "run.json").write_text("{}")
    dataset = find_dataset(job.assignment(pairs(5), training=NO_STEPS), CausalLmEncoder)
    spec, model = job.assignment(training=NO_STEPS).spec, ModelFolder(UPath(job.model), False)
    (folder := job.folder / "examples").mkdir()
    facts = build_examples(dataset, model, spec, CAUSAL_LM.task, folder, None).record.facts

    assert facts.eval_examples == 5
    assert facts.warnings[0].startswith("3 of the 5 rows have a prompt that this model was trained on")


def test_messages_speak_of_evaluating(job):
    rows = [row | {"topic": "sums"} for row in pairs(2)]
    prepared = job.prepare(rows, training=NO_STEPS | {"maxLength": 24})
    assert warned(prepared, "the end is not evaluated")
    assert warned(prepared, "evaluates prompt and completion")
    assert "would not be evaluated" in job.refusal([rows[0] | {"hint": "Add"}], training=NO_STEPS).message
    assert "nothing to evaluate" in job.refusal([{"prompt": "A", "completion": ""}], training=NO_STEPS).message


def test_a_refusal_for_lack_of_held_out_rows_names_what_needs_them(job):
    (job.folder / "eval.jsonl").write_text(jsonl(pairs(2)))
    dataset = {"evalUri": "pvc://data/eval.jsonl"}

    assert "But graders need" in job.refusal(pairs(2), dataset=dataset, graders=[{"builtin": "json"}]).message
    assert "But a job of no steps needs" in job.refusal(dataset=dataset, training=NO_STEPS).message
