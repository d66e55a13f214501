"""The cache, the held-out split and the worker processes."""

import json
import os
import subprocess
import sys

import pytest

from finetune_api.errors import JobError
from finetune_api.outcome import Outcome
from finetune_api.reasons import Reason
from finetune_trainer.data import scan, workers
from finetune_trainer.preparation import example_cache
from finetune_trainer.preparation import prepare as preparation
from finetune_trainer.preparation.records import open_prepared, preparation_path
from support.chat_templates import STYLES
from support.data import DataJob, chat, jsonl, marked, pairs, save_model_stub, warned
from support.tokenizers import save_tiny_tokenizer


def entries(job):
    return sorted(path.name for path in (job.output / ".work/examples").iterdir() if path.is_dir())


def test_a_second_job_with_the_same_inputs_tokenizes_nothing(job, monkeypatch):
    first = job.prepare(pairs(3))
    monkeypatch.delattr(example_cache, "build_examples")

    assert marked(job.prepare(pairs(3), owner="another", training={"learningRate": 1})) == marked(first)


def test_prepared_data_is_found_without_reading_a_row(job, monkeypatch):
    first = job.prepare(pairs(3))
    monkeypatch.delattr(scan, "read_rows")

    assert job.prepare().facts == first.facts


def test_rows_that_changed_since_the_last_preparation_are_checked_again(tmp_path):
    job, masked = DataJob(tmp_path), {"objective": "masked-lm"}
    save_model_stub(job.model, model_type="bert")
    job.prepare([{"text": "Some words"}], training=masked)

    assert "these rows are chats" in job.refusal(pairs(1), training=masked).message


def test_data_tokenizer_template_and_settings_each_renew_the_cache(job):
    hashes = {job.prepare(pairs(3)).data_hash}
    written = (job.folder / "rows.jsonl").stat()
    assignment = job.assignment(jsonl(pairs(3)).replace("Answer", "ANSWER"))
    os.utime(job.folder / "rows.jsonl", ns=(written.st_atime_ns, written.st_mtime_ns))
    preparation.prepare(assignment)
    hashes.add(open_prepared(assignment).data_hash)
    hashes.add(job.prepare(training={"maxLength": 22}).data_hash)
    hashes.add(job.prepare(model={"chatTemplate": STYLES["plain"]["chat_template"]}).data_hash)
    hashes.add(job.prepare(dataset={"columns": {"text": "prompt"}}).data_hash)
    save_tiny_tokenizer(job.model, extra_tokens=["Question"])
    hashes.add(job.prepare().data_hash)

    assert len(hashes) == len(entries(job)) == 6


def test_the_data_hash_depends_on_the_examples_and_not_on_how_they_were_saved(job):
    as_table = job.prepare("prompt;completion\r\nQuestion 0;Answer 0\r\n", "rows.csv")

    assert as_table.data_hash == job.prepare(pairs(1)).data_hash


def test_a_stranger_in_the_same_output_changes_nothing_for_its_owner(job):
    owner = job.assignment(pairs(3))
    preparation.prepare(owner)
    (job.output / "run.json").write_text("the owner's")
    job.prepare(pairs(5), owner="stranger")

    assert len(open_prepared(owner).train) == 3
    assert sorted(path.name for path in job.output.iterdir()) == [".work", "run.json"]
    assert (job.output / "run.json").read_text() == "the owner's"


def test_a_failed_preparation_leaves_no_entry(job):
    job.refusal([*pairs(3), {}])

    assert entries(job) == []


def test_a_trainer_that_cannot_see_the_prepared_data_says_so(job):
    with pytest.raises(JobError) as raised:
        open_prepared(job.assignment(pairs(1)))

    assert raised.value.reason == Reason.STORAGE_NOT_SHARED


def test_held_out_rows_depend_on_the_seed_alone_and_leave_the_rest_in_order(job):
    everything = marked(job.prepare(pairs(40)))

    def held_out(**training):
        prepared = job.prepare(dataset={"evalFraction": 0.1}, training=training)
        rows = marked(prepared, prepared.eval)
        assert marked(prepared) == [row for row in everything if row not in rows]
        return [everything.index(row) for row in rows]

    assert held_out() == held_out(batchSize=3, shuffle=False, maxLength=99) == [13, 27, 38, 39]
    assert held_out(seed=1) != held_out()


def test_examples_of_one_chat_are_held_out_together(tmp_path):
    rows = [chat(f"user: {number}", "assistant: A", "user: B", "assistant: C") for number in range(10)]
    prepared = DataJob(tmp_path, **STYLES["reasoning"]).prepare(rows, dataset={"evalFraction": 0.3})

    openings = [{text[:18] for text in marked(prepared, split)} for split in (prepared.train, prepared.eval)]
    assert [len(chats) for chats in openings] == [7, 3]


def test_a_separate_file_is_held_out_and_counted_apart(job):
    (job.folder / "eval.jsonl").write_text(jsonl(pairs(7)[5:]))
    prepared = job.prepare(pairs(5), dataset={"evalUri": "pvc://data/eval.jsonl", "evalFraction": 0})

    assert (len(prepared.train), len(prepared.eval)) == (5, 2)
    assert (prepared.facts.data.rows, prepared.facts.data.eval_examples) == (5, 2)


def test_the_file_of_eval_uri_is_trained_only_if_uri_names_it_too_and_that_is_reported(job):
    job.assignment(pairs(7)[5:], "set/held-out.jsonl")
    job.assignment(pairs(5), "set/rows.jsonl")
    held_out = {"evalUri": "pvc://data/set/held-out.jsonl"}

    assert job.prepare(name="set", dataset=held_out).facts.data.rows == 5
    assert warned(job.prepare(name="set/held-out.jsonl", dataset=held_out), "2 of the 2 rows of evalUri")
    assert job.prepare(name="set/rows.jsonl", dataset=held_out).facts.data.warnings == []


def test_one_row_cannot_be_split(job):
    assert job.refusal(pairs(1), dataset={"evalFraction": 0.5}).field == "spec.dataset.evalFraction"


@pytest.fixture
def many_workers(monkeypatch):
    monkeypatch.setattr(scan, "_BATCH_ROWS", 3)
    monkeypatch.setattr(workers, "threads_per_rank", lambda _: 3)


def test_workers_keep_the_order_and_the_counts_of_one_process(job, request):
    rows = [*pairs(30), {}, *pairs(30)]
    alone = job.prepare(rows, dataset={"maxBadRows": 1})
    request.getfixturevalue("many_workers")
    together = job.prepare(rows, dataset={"maxBadRows": 2})

    assert (together.data_hash, together.facts) == (alone.data_hash, alone.facts)


@pytest.mark.usefixtures("many_workers")
def test_a_refusal_in_a_worker_reaches_the_user(job):
    error = job.refusal([*pairs(30), {"prompt": "A", "completion": "B", "image": "cat.png"}])

    assert error.message.startswith("rows.jsonl, line 31: field image")


@pytest.mark.usefixtures("many_workers")
def test_a_worker_that_dies_fails_the_job_instead_of_hanging_it():
    with pytest.raises(JobError, match="was killed"):
        list(workers.map_in_order(lambda item: os._exit(1) if item == 9 else item, iter(range(20))))


def imports_of_the_prepare_pod(job):
    assignment = job.assignment(pairs(3)).model_copy(update={"outcome_path": str(job.folder / "outcome")})
    command = [sys.executable, "-X", "importtime", "-m", "finetune_trainer", "prepare"]
    environment = os.environ | {"FINETUNE_ASSIGNMENT": assignment.to_variable()}
    imports = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    assert Outcome.model_validate_json((job.folder / "outcome").read_text()).facts.data.examples == 3
    return imports


@pytest.mark.slow
def test_prepared_data_is_found_without_the_slow_libraries(job):
    job.prepare(pairs(3))
    imports = imports_of_the_prepare_pod(job)

    assert [name for name in ("transformers", "tokenizers", "torch") if f" {name}." in imports] == []


def test_a_record_that_was_stored_twice_is_read_and_replaced_in_its_whole_form(job):
    assignment = job.assignment(pairs(1))
    preparation.prepare(assignment)
    (file,) = preparation_path(assignment).parent.iterdir()
    whole = json.loads(file.read_text())
    file.with_suffix(".full.json").write_text(json.dumps(whole))
    file.write_text(json.dumps({key: value for key, value in whole.items() if key != "inputsHash"}))

    assert open_prepared(assignment).inputs_hash == whole["inputsHash"]
    preparation.prepare(job.assignment(pairs(2)))
    assert len(open_prepared(assignment).train) == 2
