import contextlib
import subprocess
import sys
import threading
import time

import psutil
import pytest

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.output import ownership
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints import catalog
from finetune_trainer.output.checkpoints.catalog import Checkpoint, CheckpointManifest
from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.files import list_names, write_durably
from finetune_trainer.output.metrics import MetricsFile, parse_metrics
from finetune_trainer.output.ownership import OutputHeartbeat, acquire_output, heartbeating, read_holder
from support.records import job_spec, step_metrics


@pytest.fixture(params=["volume", pytest.param("s3", marks=pytest.mark.slow)])
def output(request, tmp_path):
    return resolve_mounted(request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "out"), {}, {})


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(ownership, "HEARTBEAT_SECONDS", 0.02)


def claim(output, owner="uid-a", attempt=1):
    return acquire_output(output, Assignment(name=f"job-{owner}", spec=job_spec(), owner=owner, attempt=attempt))


def rewrite_claim(attempt, **fields):
    attempt.holder_path.write_text(read_holder(attempt).model_copy(update=fields).model_dump_json())
    return attempt


def elsewhere(attempt):
    return rewrite_claim(attempt, machine="another node")


def running(attempt, stopping=False):
    return heartbeating(attempt, lambda: stopping, lambda: None)


def test_a_new_attempt_of_the_same_job_takes_over_and_the_old_one_learns_of_it(output):
    told = threading.Event()
    with heartbeating(claim(output), lambda: False, told.set):
        assert claim(output, attempt=2).is_current()
        assert told.wait(60)


def test_an_old_attempt_that_starts_late_cannot_take_over(output):
    newer = claim(output, attempt=2)
    with pytest.raises(JobError) as caught:
        claim(output, attempt=1)
    assert caught.value.reason == Reason.DISRUPTED
    assert newer.is_current()


@pytest.mark.parametrize("place", [lambda attempt: attempt, elsewhere], ids=["here", "elsewhere"])
def test_a_running_job_keeps_others_out_until_it_ends(output, place):
    with running(place(claim(output))), pytest.raises(JobError, match="'job-uid-a' is still training") as caught:
        claim(output, "uid-b")
    assert caught.value.reason == Reason.OUTPUT_CONFLICT
    assert claim(output, "uid-b").number == 2


def test_two_local_runs_are_two_owners(output):
    with running(claim(output, "local")), pytest.raises(JobError, match="still training"):
        claim(output, "local")


def test_a_killed_process_gives_way_without_a_wait_even_before_it_is_reaped(output, monkeypatch):
    with subprocess.Popen([sys.executable, "-S", "-c", "pass"]) as dead:
        process = psutil.Process(dead.pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        attempt = rewrite_claim(claim(output), pid=dead.pid, process_started=process.create_time())
        attempt.heartbeat_path.write_text(OutputHeartbeat(state="running", unix_time=time.time()).model_dump_json())
        monkeypatch.setattr(ownership, "LEASE_SECONDS", None)
        assert claim(output, "uid-b").number == 2


@pytest.mark.parametrize("claim_text", [None, '{"tor'])
def test_an_owner_on_a_lost_node_gives_way_when_its_heartbeat_stands_still(output, monkeypatch, claim_text):
    monkeypatch.setattr(ownership, "LEASE_SECONDS", 0.1)
    attempt = elsewhere(claim(output))
    if claim_text:
        attempt.holder_path.write_text(claim_text)
    attempt.heartbeat_path.write_text(OutputHeartbeat(state="running", unix_time=time.time() + 9999).model_dump_json())
    assert claim(output, "uid-b").number == 2


def test_a_deleted_job_may_finish_its_last_checkpoint_before_its_successor_starts(output):
    old, numbers = elsewhere(claim(output)), []
    successor = threading.Thread(target=lambda: numbers.append(claim(output, "uid-b").number))
    with running(old, stopping=True):
        successor.start()
        successor.join(0.3)
        assert old.is_current()
    successor.join(60)
    assert numbers == [2]


def test_two_claims_at_once_never_share_a_number(output, monkeypatch):
    first, wait_for_output, stale_views = claim(output), ownership.wait_for_output, [None]
    monkeypatch.setattr(
        ownership, "wait_for_output", lambda *args: stale_views.pop() if stale_views else wait_for_output(*args)
    )
    token = read_holder(first).token
    assert claim(output, attempt=2).number == 2
    assert read_holder(first).token == token


def test_an_attempt_frozen_between_its_check_and_its_move_overwrites_nothing(output, monkeypatch):
    old, check = claim(output), OutputAttempt.ensure_current

    def check_and_freeze(attempt):
        check(attempt)
        if attempt == old:
            claim(output, attempt=2).publish(output / "run.json", b"new")

    monkeypatch.setattr(OutputAttempt, "ensure_current", check_and_freeze)
    with pytest.raises(JobError, match="newer attempt"):
        old.publish(output / "run.json", b"old")
    assert (output / "run.json").read_bytes() == b"new"


def test_a_superseded_attempts_steps_stay_out_of_the_metrics(output):
    old = MetricsFile(claim(output), [])
    for step in (1, 2, 3):
        old.add(step_metrics(step))
    new = MetricsFile(claim(output, attempt=2), [step_metrics(1)])
    new.add(step_metrics(2))
    old.add(step_metrics(4))
    new.close()
    with contextlib.suppress(JobError):
        old.close()
    assert [line.step for line in parse_metrics((output / "metrics.jsonl").read_bytes())] == [1, 2]


def commit(attempt, step):
    checkpoint = Checkpoint(step=step, attempt=attempt.number)
    files = {"__0_0.distcp": write_durably(attempt.output / checkpoint.path / "__0_0.distcp", b"x")}
    catalog.commit(attempt, checkpoint, CheckpointManifest(step=step, scaler={}, files=files))
    return checkpoint


def test_pruning_counts_only_good_checkpoints_and_never_a_successors(output):
    old = claim(output)
    _, good, corrupt = commit(old, 1), commit(old, 2), commit(old, 3)
    write_durably(output / Checkpoint(step=4, attempt=1).path / "__1_0.distcp", b"x")
    write_durably(output / "checkpoints/notes.txt", b"a user's file")
    new = claim(output, attempt=2)
    latest = commit(new, 3)
    catalog.prune(old, keep=1, corrupt=())
    assert len(catalog.list_checkpoints(output)) == 5
    catalog.prune(new, keep=2, corrupt={corrupt})
    assert catalog.list_checkpoints(output) == [latest, good]
    assert "notes.txt" in list_names(output / "checkpoints")


def test_pruning_leaves_what_a_user_put_into_a_checkpoint(output):
    attempt = claim(output)
    old, _ = commit(attempt, 1), commit(attempt, 2)
    write_durably(output / old.path / "converted.safetensors", b"a user's file")
    catalog.prune(attempt, keep=1, corrupt=())
    assert list_names(output / old.path) == ["converted.safetensors"]


def test_an_export_replaces_its_own_earlier_files_and_deletes_no_others(output):
    earlier = {"model/model-1.safetensors": write_durably(output / "model/model-1.safetensors", b"an older layout")}
    write_durably(output / "model/model.gguf", b"a user's file")
    write_durably(output / "model/model.safetensors", b"another")
    folder = ExportFolder(claim(output), "model", step=4)
    folder.write("config.json", b"{}")
    folder.write("model.safetensors", b"weights")
    assert "config.json" not in list_names(output / "model")
    assert folder.publish("model", earlier)["model/model.safetensors"].size == 7
    assert list_names(output / "model") == ["config.json", "model.gguf", "model.safetensors"]
    assert (output / "replaced/attempt-1/model/model.safetensors").read_bytes() == b"another"
