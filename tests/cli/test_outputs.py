"""`finetune ls` and `finetune rm`."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_trainer.base.storage.entries import sha256_of
from finetune_trainer.output import removal
from finetune_trainer.output.ownership import acquire_output, heartbeating
from support.commands import finetune
from support.records import job_spec
from support.runs import TinyJob

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "trainer/output"
CHECKPOINT = "checkpoints/step-00000002-attempt-1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The output of an adapter on a checkpoint, which has every kind of folder, beside that of its parent."""
    job = TinyJob.create(tmp_path_factory.mktemp("outputs"), training={"maxSteps": 2}, dataset={"evalFraction": 0.3})
    job.train()
    job.variant(
        "tuned",
        model={"uri": f"job-output/{CHECKPOINT}"},
        lora={"rank": 4},
        output={"uri": "out", "merged": True},
        monitoring={"trackers": ["tensorboard"]},
    ).train()
    (job.manifest.parent / "out/logs").mkdir()
    (job.manifest.parent / "out/logs/attempt-1-node-0-part-0001.jsonl").write_text("{}\n")
    return job.manifest.parent


@pytest.fixture
def out(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained / "out", tmp_path / "out")


def files(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_symlink() or file.is_file()}


def answer(monkeypatch, typed, *, terminal=True):
    stdin = io.StringIO(typed)
    stdin.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", stdin)


def test_outputs_are_listed_with_their_verdict_and_size(out, tmp_path):
    shutil.copytree(STORED / "format_1/full-output", out / "sweep/old")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged/run.json").write_text("{")
    (tmp_path / "loop").symlink_to(tmp_path)

    damaged, new, old = json.loads(finetune("ls", tmp_path, "-o", "json").out)["outputs"]
    assert [entry["uri"] for entry in (damaged, new, old)] == [f"{tmp_path}/damaged", str(out), f"{out}/sweep/old"]
    assert new["sizeBytes"] == sum((out / name).stat().st_size for name in files(out) if not name.startswith("sweep"))
    assert (new["finished"], new["verdict"][:17], old["finished"]) == (True, "The held-out loss", False)
    assert "is damaged" in damaged["verdict"]
    assert finetune("ls", "out").out.splitlines()[1].split()[:3] == ["out", "tuned", "2/2"]
    assert finetune("ls", "absent").code == 2


def test_nothing_is_deleted_without_consent(out, monkeypatch):
    before = files(out)
    answer(monkeypatch, "y\n", terminal=False)
    code, listed, error = finetune("rm", "out")
    assert (code, f"{CHECKPOINT}/" in listed, "pass --yes" in error) == (2, True, True)
    answer(monkeypatch, "\n")
    assert (finetune("rm", "out").code, files(out)) == (1, before)

    answer(monkeypatch, "y\n")
    assert {"base", "merged", "tensorboard", "prompts.npz", ".work"} <= {path.name for path in out.iterdir()}
    assert (finetune("rm", "out").code, out.exists()) == (0, False)


def test_what_a_user_added_or_edited_stays_and_is_named(out, tmp_path):
    entry = next(out.glob("base/[!.]*")).relative_to(out)
    added = ["notes.txt", "model/model.gguf", f"{CHECKPOINT}/mine.bin", "logs/mine.log", f"{entry}/mine", "data/a.csv"]
    added = ["report.html", "reference.npz", *added]
    (out / "data").mkdir()
    for name in added:
        (out / name).write_text("mine")
    edited = ["model/README.md", f"{CHECKPOINT}/metrics.jsonl", f"{entry}/config.json"]
    for name in edited:
        (out / name).write_bytes((out / name).read_bytes()[:-1] + b"?")

    result = json.loads(finetune("rm", "out", "--yes", "-o", "json").out)

    assert files(out) == {*added, *edited}
    assert {kept["path"] for kept in result["kept"]} == {*added[:-1], "data/", *edited}


def test_no_link_is_followed_and_no_path_is_taken_from_the_record(out, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for name in ("merged", "checkpoints", ".work/examples"):
        (out / name).rename(elsewhere / Path(name).name)
        (out / name).symlink_to(elsewhere / Path(name).name)
    (out / ".work/jobs/link").symlink_to(elsewhere)
    (elsewhere / "victim").write_text("mine")
    before, record = files(elsewhere), json.loads((out / "run.json").read_text())
    (tmp_path / "link").symlink_to(out)
    assert "no link is followed" in finetune("rm", "link/", "--yes").err

    forged = shutil.copytree(out, tmp_path / "forged", symlinks=True)
    digest = {"size": 4, "sha256": sha256_of(UPath(elsewhere / "victim"))}
    paths = dict.fromkeys(("../elsewhere/victim", "model/../../elsewhere/victim", str(elsewhere / "victim")), digest)
    (forged / "run.json").write_text(json.dumps(record | {"export": record["export"] | paths}))
    finetune("rm", "forged", "--yes")

    assert finetune("rm", "out", "--yes").code == 0
    assert (files(elsewhere), files(out)) == (before, {"merged", "checkpoints", ".work/examples"})


@pytest.mark.parametrize("uri", [".", "out/model", "out/run.json", "absent", "foreign", "cache", ""])
def test_a_folder_that_is_no_output_is_refused(out, tmp_path, uri):
    for name in ("foreign/run.json", "foreign/metrics.jsonl", "cache/.work/tool/state"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = files(tmp_path)
    assert (finetune("rm", uri, "--yes").code, files(tmp_path)) == (2, before)


def test_what_a_job_left_that_never_trained_is_deleted(out, tmp_path):
    shutil.copytree(out / ".work", tmp_path / "prepared/.work")
    (tmp_path / "prepared/report.html").write_text("mine")
    assert (finetune("rm", "prepared", "--yes").code, files(tmp_path / "prepared")) == (0, {"report.html"})


@pytest.mark.parametrize("stored", sorted(STORED.glob("format_1*/*-output")), ids=lambda path: path.name)
def test_the_outputs_of_earlier_releases_are_deleted_whole(stored, tmp_path):
    output = shutil.copytree(stored, tmp_path / "old")
    assert (finetune("rm", output, "--yes").code, files(tmp_path), output.exists()) == (0, set(), False)


def test_a_removal_that_is_cut_off_at_any_file_can_be_run_again(out, monkeypatch):
    (out / "model/README.md").write_text("mine")
    delete, allowed = removal._delete, []

    def delete_one_file(output, path):
        if not allowed:
            raise KeyboardInterrupt
        delete(output, path)
        allowed.clear()

    monkeypatch.setattr(removal, "_delete", delete_one_file)
    for _ in range(len(files(out)) - 1):
        allowed.append(True)
        code = finetune("rm", "out", "--yes").code
    assert (code, files(out)) == (0, {"model/README.md"})


def test_a_file_that_is_edited_while_the_question_waits_stops_the_removal(out, monkeypatch):
    before = files(out)
    answer(monkeypatch, "")
    sys.stdin.readline = lambda: (out / "model/README.md").write_text("mine") and "y"
    assert ("has changed since it was listed" in finetune("rm", "out").err, files(out)) == (True, before)


def test_only_the_checkpoints_go_and_the_loss_of_an_unfinished_run_is_named(out, tmp_path):
    others = {name for name in files(out) if not name.startswith("checkpoints/")}
    code, _, error = finetune("rm", "out", "--checkpoints", "--yes")
    assert (code, error, files(out), (out / "checkpoints").exists()) == (0, "", others, False)

    shutil.copytree(STORED / "format_1/lora-output", tmp_path / "unfinished")
    assert "its checkpoints are its only result" in finetune("rm", "unfinished", "--checkpoints").err


def test_the_loss_of_an_adapters_base_is_named(out, trained, tmp_path):
    shutil.copytree(trained / "job-output", tmp_path / "first")
    record = json.loads((out / "run.json").read_text())
    (out / "run.json").write_text(json.dumps(record | {"baseUri": str(trained / "first/model")}))
    assert "the adapter in out has its base here" in finetune("rm", "first").err
    assert "has its base here" not in finetune("rm", "first", "--checkpoints").err

    (out / "run.json").write_text(json.dumps(record | {"baseUri": str(trained / "first" / CHECKPOINT)}))
    assert "the adapter in out has its base here" in finetune("rm", "first", "--checkpoints").err


def test_an_archive_with_a_damaged_directory_is_kept(out):
    archive = out / "prompts.npz"
    archive.write_bytes(archive.read_bytes().replace(b"PK\x01\x02", b"????"))
    assert (finetune("rm", "out", "--yes").code, files(out)) == (0, {"prompts.npz"})


def test_an_output_is_not_deleted_under_a_job(out):
    attempt = acquire_output(UPath(out), Assignment(name="busy", spec=job_spec()))
    with heartbeating(attempt, lambda: False, lambda: None):
        for options in ([], ["--checkpoints"]):
            code, _, error = finetune("rm", "out", "--yes", *options)
            assert (code, "'busy' is still training" in error) == (2, True)
    assert finetune("rm", "out", "--yes").code == 0


def test_they_need_nothing_of_the_trainer_extra(out):
    script = (
        "import sys\nfrom finetune_api import extras\nfrom finetune_cli import main\n"
        "sys.modules.update(dict.fromkeys(extras.TRAINER_MODULES))\n"
        "import finetune_client\nmain.main(['rm', 'out', '--yes'])"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not out.exists()
