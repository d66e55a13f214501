"""Preparation copies spec.code, hashes it and tries the graders."""

import pytest
from upath import UPath

from finetune_api.errors import HoldsAnotherRun
from finetune_api.reasons import Reason
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.output.identity import check_output_and_read_record, check_same_inputs
from finetune_trainer.output.record import resolved_spec
from finetune_trainer.preparation import code
from finetune_trainer.preparation.prepare import prepare, prepare_again_if_needed
from finetune_trainer.preparation.records import open_prepared, read_preparation
from support.data import pairs
from support.records import run_record

GOOD = "def f(completions):\n    return [1] * len(completions)\n"
ROWS = [row | {"topic": "t"} for row in pairs(8)]


def graded(job, files=None, uri=None, graders=({"function": "rewards:f"},), rows=ROWS, **sections):
    for name, content in ({"rewards.py": GOOD} if files is None else files).items():
        (job.folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / "code" / name).write_text(content)
    sections |= {"code": {"uri": uri or "pvc://data/code"}, "dataset": {"evalFraction": 0.5}}
    return job.assignment(rows, graders=list(graders), **sections)


def prepared(assignment):
    prepare(assignment)
    return open_prepared(assignment)


def test_the_hash_depends_on_the_code_alone(job, hub):
    expected = prepared(graded(job, {"rewards.py": GOOD, "__pycache__/rewards.pyc": "x", ".env": "KEY=1"})).code_hash
    mount = job.folder / "mount"
    (mount / "..2026").mkdir(parents=True)
    (mount / "..2026/rewards.py").write_text(GOOD)
    (mount / "..data").symlink_to("..2026")
    (mount / "rewards.py").symlink_to("..data/rewards.py")
    hub.push("datasets/acme/graders", {"src/rewards.py": GOOD.encode(), "README.md": b""})

    folders = ("configmap://graders", "hf://datasets/acme/graders/src", str(job.folder / "code"))
    for uri in (*folders, *(f"{folder}/rewards.py" for folder in folders)):
        assignment = graded(job, uri=uri).model_copy(update={"config_maps": {"graders": str(mount)}})
        assert prepared(assignment).code_hash == expected, uri
    assert prepared(graded(job, {"labels.txt": "a"})).code_hash != expected


@pytest.mark.slow
def test_code_and_output_on_s3(job, s3, s3_server, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(job.folder))
    files = {"rewards.py": "from lib.one import f", "lib/__init__.py": "", "lib/one.py": GOOD}
    s3_server.files.pipe({f"{s3}/code/{name}": text.encode() for name, text in files.items()})
    remote = graded(job, files, uri=f"{s3}/code/", output={"uri": f"{s3}/output"})

    assert prepare_stage(remote).result == "prepared"
    assert read_preparation(remote).code_hash == prepared(graded(job, files)).code_hash


def test_trainers_use_the_copy_and_a_changed_copy_is_made_again(job):
    assignment = graded(job)
    copy = prepared(assignment).code_dir
    (job.folder / "code/rewards.py").write_text("edited")
    prepare_again_if_needed(assignment, None)
    assert (open_prepared(assignment).code_dir / "rewards.py").read_text() == GOOD

    (job.folder / "code/rewards.py").write_text(GOOD)
    (copy / "added.py").write_text("")
    prepare_again_if_needed(assignment, None)
    assert [file.name for file in copy.glob("*.py")] == ["rewards.py"]


def stored_run(job, first):
    """Puts a run of `first` into the output, and returns a function that tries to resume it with another job."""
    output = UPath(job.output)
    prepare(first)
    names = {"code_hash", "data_hash", "graded_rows_hash", "model_hash"}
    hashes = read_preparation(first).model_dump(include=names, by_alias=False)
    record = run_record().model_copy(update=hashes | {"spec": resolved_spec(first.spec)})
    (output / "run.json").write_bytes(record.to_bytes())
    (output / "metrics.jsonl").write_text("{}\n")

    def resume(assignment):
        prepare(assignment, check_output_and_read_record(output, assignment.spec))
        check_same_inputs(output, record, assignment.spec, read_preparation(assignment))

    return resume


@pytest.mark.parametrize(
    ("grader", "harmless", "change"),
    [({"builtin": "contains"}, {"topic": "u"}, {"answer": "2"}), ({"function": "rewards:f"}, {}, {"topic": "u"})],
)
def test_a_change_in_a_column_that_only_graders_read_is_another_run(job, grader, harmless, change):
    def with_columns(columns):
        return graded(job, graders=[grader], rows=[row | {"answer": "1"} | columns for row in ROWS])

    resume = stored_run(job, with_columns({}))

    resume(with_columns(harmless))
    with pytest.raises(HoldsAnotherRun, match="other expected answers or columns"):
        resume(with_columns(change))


def test_other_code_is_another_run_but_another_time_limit_is_not(job):
    resume = stored_run(job, graded(job))

    resume(graded(job, graders=[{"function": "rewards:f", "timeoutSeconds": 900}]))
    with pytest.raises(HoldsAnotherRun, match="with graders"):
        resume(graded(job, graders=[{"function": "rewards:f", "weight": 2}]))
    with pytest.raises(HoldsAnotherRun, match=r"with other files in spec\.code"):
        resume(graded(job, {"rewards.py": GOOD.replace("1", "2")}))


@pytest.mark.parametrize(
    ("uri", "reason", "words"),
    [
        ("pvc://data/code/absent.py", Reason.DATASET_NOT_FOUND, "found no file"),
        ("pvc://data/code/*.py", Reason.INVALID_SPEC, "it is a glob"),
        ("pvc://data/rows.jsonl", Reason.INVALID_SPEC, "neither a .py file nor"),
        ("pvc://data/", Reason.INVALID_SPEC, "the output lies inside"),
        ("pvc://data/code", Reason.INVALID_SPEC, "the limit is 1 MiB"),
    ],
)
def test_an_address_that_names_no_usable_code(job, monkeypatch, uri, reason, words):
    monkeypatch.setattr(code, "MAX_CODE_BYTES", 2**20)
    failure = prepare_stage(graded(job, {"rewards.py": GOOD, "weights": "x" * 2**20}, uri)).failure

    assert (failure.reason, failure.field) == (reason, "spec.code.uri")
    assert words in failure.message


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"reward.py": GOOD}, "no module rewards; the modules in spec.code are: reward"),
        ({"rewards.py": "def g(): pass"}, "rewards has no f; its functions are: g"),
        ({"rewards.py": "\ndef f(:"}, "rewards.py, line 2: SyntaxError"),
        ({"rewards.py": "import not_installed"}, "rewards.py, line 1: ModuleNotFoundError"),
        ({"rewards.py": "from random import f", "random.py": GOOD}, "Rename random.py"),
        ({"rewards.py": "def f(completions, topics, **_): pass"}, "needs the argument topics, which is not a column"),
        ({"rewards.py": "def f(topic): pass"}, "rewards.py, line 1: it returned None"),
    ],
)
def test_a_mistake_in_a_function_fails_preparation(job, files, words):
    failure = prepare_stage(graded(job, files, graders=[{"builtin": "contains"}, {"function": "rewards:f"}])).failure

    assert (failure.reason, failure.field) == (Reason.INVALID_SPEC, "spec.graders[1]")
    assert words in failure.message


def test_a_function_that_fails_on_one_row_passes_the_trial(job, caplog):
    first = prepared(graded(job)).held_out_rows[0]
    source = f"def f(completions): return [1 / (text != {first.expected!r}) for text in completions]"

    assert prepare_stage(graded(job, {"rewards.py": source})).result == "prepared"
    assert f"{first.place}: f: rewards.py, line 1: ZeroDivisionError" in caplog.text


def test_every_expected_answer_must_suit_a_built_in_grader(job):
    last = prepared(graded(job)).held_out_rows[-1]
    rows = [row | {"completion": "Many"} if row["completion"] == last.expected else row for row in ROWS]
    failure = prepare_stage(graded(job, graders=[{"builtin": "number"}], rows=rows)).failure

    assert failure.reason == Reason.DATASET_INVALID
    assert f"{last.place}: number: the expected answer 'Many' holds no number" in failure.message
