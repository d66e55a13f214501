"""Who ran a job: what the commands write into it, and what they show of it."""

import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from finetune_api.errors import ClusterError
from finetune_api.labels import SUBMITTER_ANNOTATION
from finetune_client import Client, client
from finetune_trainer.output.record import AttemptStart
from support.commands import finetune
from support.fake_cluster import FakeCluster
from support.records import job_spec, run_record, step_metrics, write_run

SPEC = job_spec(output={"uri": "pvc://work/out"}).to_wire()
PROGRESS = {"step": 4, "totalSteps": 4, "evalLossBefore": 2.0, "evalLoss": 2.5}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = FakeCluster(tmp_path)
    monkeypatch.setattr(client, "ClusterClient", lambda *_: cluster)
    monkeypatch.chdir(tmp_path)
    return cluster


def job(**metadata):
    return {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": metadata, "spec": SPEC}


def submitter_of(body):
    return body["metadata"].get("annotations", {}).get(SUBMITTER_ANNOTATION)


def test_each_new_job_gets_the_callers_name_and_an_edit_keeps_the_creators(cluster, tmp_path):
    copied = job(name="tuned", annotations={SUBMITTER_ANNOTATION: "eve", "note": "kept"})
    assert Client().submit(copied).body["metadata"]["annotations"] == {SUBMITTER_ANNOTATION: "ann", "note": "kept"}
    cluster.user = "bob"
    assert submitter_of(Client().submit(copied, {"suspend": True}).body) == "ann"
    cluster.set_status("tuned", "Failed")
    assert submitter_of(Client().submit(copied, replace=True).body) == "bob"

    (tmp_path / "job.json").write_text(json.dumps(copied))
    assert finetune("submit", "-f", "job.json", "--sweep", "training.seed=1,2").code == 0
    assert [submitter_of(cluster.jobs[name]) for name in ("tuned-1", "tuned-2")] == ["bob", "bob"]

    cluster.apply_job(job(name="from-git"))
    assert submitter_of(Client().submit(copied, name="from-git").body) is None


def test_a_cluster_that_does_not_name_the_caller_gets_a_job_without_a_name(cluster, monkeypatch, caplog):
    def refuse(*_):
        raise ClusterError("forbidden", 403)

    monkeypatch.setattr("finetune_client.submission.check_paths", lambda *_: None)
    monkeypatch.setattr(cluster, "request", refuse)
    assert submitter_of(Client().submit(job(name="tuned", annotations={SUBMITTER_ANNOTATION: "eve"})).body) is None
    assert "no submitter is recorded" in caplog.text


def write_started_run(folder, *starts):
    record = run_record(starts=[])
    for name, step in starts:
        start = AttemptStart(attempt=1, time=datetime.now(UTC), from_step=step, hardware="1 x CPU", submitter=name)
        record = record.with_start(start)
    return write_run(folder, record, [step_metrics(step) for step in (1, 2, 3)])


@pytest.mark.parametrize(
    ("starts", "submitter", "shown"),
    [
        ([("ann", 0), ("ann", 1)], "ann", "ann"),
        ([("ann", 0), ("bob", 1), ("ann", 1), (None, 2), ("bob", 2)], "ann", "ann, resumed by bob and unknown"),
        ([("ann", 0), ("cy", 1), ("bob", 0)], "bob", "bob"),
        ([(None, 0), ("bob", 2)], None, "unknown, resumed by bob"),
        ([(None, 0), (None, 2)], None, "-"),
    ],
)
def test_a_run_belongs_to_who_began_it_and_names_those_who_resumed_it(tmp_path, starts, submitter, shown):
    output = write_started_run(tmp_path / "out", *starts)

    assert json.loads((output / "run.json").read_text())["submitter"] == submitter
    header, row = finetune("ls", output).out.splitlines()
    assert row[header.index("SUBMITTER") : header.index("VERDICT")].strip() == shown
    rows = [" ".join(line.split()) for line in finetune("report", output).out.splitlines() if "Submitter" in line]
    assert rows == ([] if shown == "-" else [f"Submitter {shown}"])


def test_a_name_stays_text(tmp_path):
    output = write_started_run(tmp_path / "out", ("<b>ann\x1b[2J\nbob", 0))
    printed = finetune("report", output, "--html", tmp_path / "page.html").out + finetune("ls", output).out
    page = (tmp_path / "page.html").read_text()
    assert (printed.count("<b>ann?[2J bob"), "<b>ann" in page, "&lt;b&gt;ann?[2J" in page) == (2, False, True)


def test_a_user_who_may_not_create_pods_gets_the_verdict_from_the_status(cluster):
    cluster.may_make_pods = False
    for name, phase in (("done", "Succeeded"), ("busy", "Running")):
        cluster.apply_job(job(name=name, annotations={SUBMITTER_ANNOTATION: "unchecked"}))
        cluster.set_status(name, phase)
        cluster.jobs[name]["status"] |= {"progress": PROGRESS, "message": "Training."}
    cluster.jobs["done"]["status"]["submitter"] = "ann"

    code, printed, notes = finetune("report", "done", "job://busy")
    assert (code, "from the status alone" in notes, printed) == (0, True, finetune("ls").out)
    _, done, busy = (line.split(maxsplit=4) for line in printed.splitlines())
    assert (done[:3], "from 2 to 2.5" in done[4]) == (["done", "ann", "Succeeded"], True)
    assert busy == ["busy", "-", "Running", "-", "Training."]
    (summary,) = Client().report("done")
    assert (summary["verdict"], summary["worseThanBase"], summary["evalLoss"]) == (done[4], True, 2.5)
    assert (Client().get("busy").verdict, Client().get("done").metrics) == (None, {"evalLoss": 2.5})

    for arguments in (["done", "--html", "page.html"], ["pvc://work/out"], ["job://done/inside"]):
        refused = finetune("report", *arguments)
        assert (refused.code, "forbidden" in refused.err) == (2, True)


def test_without_the_trainer_extra_the_client_copies_and_reports_and_says_what_check_needs(tmp_path):
    write_started_run(tmp_path / "out", ("ann", 0))
    script = """
import sys
from finetune_api.extras import TRAINER_MODULES
sys.modules.update(dict.fromkeys(TRAINER_MODULES))
from finetune_client import client
client.ClusterClient = lambda *_: None
own = client.Client(mounts={"work": "."})
assert own.cp("out", "pvc://work/copy")
assert own.report("pvc://work/copy", html="page.html")[0]["submitter"] == "ann"
own.check("job.yaml")
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ran.stdout, "Client.check needs" in ran.stderr.splitlines()[-1]) == ("", True), ran.stderr
