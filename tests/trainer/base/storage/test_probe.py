"""What the prepare pod finds out about storage: missing operations, and the disk that S3 needs."""

import base64
import errno
import hashlib
import os
import tempfile
from pathlib import Path

import pytest
from aiobotocore.client import AioBaseClient
from botocore.exceptions import ClientError

from finetune_api.assignment import DISK_VARIABLE
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.launch.storage_probe import SINGLE_WRITER_VARIABLE, probe_large_copies, probe_storage
from finetune_trainer.output.files import open_durably, remove_folder
from finetune_trainer.preparation.records import open_prepared
from support.data import pairs
from support.hub import files_of
from support.placement import LLAMA_8B, with_data
from support.world import World

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture
def intercept(monkeypatch):
    """Lets a test see, change or refuse each request on its way to the real server."""
    send = AioBaseClient._make_api_call

    def install(hook):
        async def hooked(client, operation, arguments):
            hook(operation, arguments)
            return await send(client, operation, arguments)

        monkeypatch.setattr(AioBaseClient, "_make_api_call", hooked)

    return install


def refusing(refused, status=501, code="NotImplemented"):
    def hook(operation, _):
        if operation == refused:
            raise ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}, operation)

    return hook


def probe_for_a_large_model(assignment):
    probe_storage(assignment)
    probe_large_copies(assignment, with_data(LLAMA_8B, 512))


def objects_in(s3, server):
    """SeaweedFS keeps a folder for a while after its last object has gone."""
    return [name for name, entry in server.files.find(s3, detail=True).items() if entry["type"] == "file"]


def test_a_complete_store_passes_and_keeps_nothing(job, s3, s3_server, tmp_path):
    for uri in (s3, str(tmp_path / "out")):
        probe_for_a_large_model(job.assignment(output={"uri": uri}))

    assert (objects_in(s3, s3_server), list((tmp_path / "out/.work").iterdir())) == ([], [])


@pytest.mark.parametrize("operation", ["CopyObject", "DeleteObjects", "UploadPartCopy"])
def test_a_bucket_that_lacks_an_operation_is_refused_by_its_name(job, s3, s3_server, intercept, operation):
    intercept(refusing(operation))
    with pytest.raises(JobError, match=f"does not support {operation} .HTTP 501") as raised:
        probe_for_a_large_model(job.assignment(output={"uri": s3}))

    assert (raised.value.reason, objects_in(s3, s3_server)) == (Reason.OUTPUT_NOT_WRITABLE, [])


def test_a_deletion_of_several_objects_has_the_md5_that_many_stores_demand(job, s3):
    path, requests = resolve(f"{s3}/folder/file", job.assignment()), []
    path.write_bytes(b"x")
    path.fs.connect().meta.events.register(
        "before-send.s3.DeleteObjects", lambda request, **_: requests.append(request)
    )
    remove_folder(path.parent)

    (request,) = requests
    assert request.headers["Content-MD5"] == base64.b64encode(hashlib.md5(request.body).digest())
    assert not path.exists()


def test_a_small_export_needs_no_copy_in_parts(job, s3, intercept):
    intercept(refusing("UploadPartCopy"))

    assert prepare_stage(job.assignment(pairs(2), output={"uri": s3}), in_pod=True).result == "prepared"


def test_a_bucket_that_ignores_conditions_is_refused_unless_the_job_has_it_to_itself(job, s3, intercept, monkeypatch):
    intercept(lambda _, arguments: arguments.pop("IfNoneMatch", None))
    assignment = job.assignment(pairs(2), output={"uri": s3})
    assert "If-None-Match" in prepare_stage(assignment, in_pod=True).failure.message

    monkeypatch.setenv(SINGLE_WRITER_VARIABLE, "1")
    assert prepare_stage(assignment, in_pod=True).result == "prepared"


def test_a_mounted_bucket_that_cannot_rename_folders_is_refused_by_name(job, monkeypatch):
    def like_gcsfuse(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(Path, "rename", like_gcsfuse)
    failure = prepare_stage(job.assignment(pairs(2)), in_pod=True).failure

    assert (failure.reason, failure.field) == (Reason.OUTPUT_NOT_WRITABLE, "spec.output.uri")
    assert "cannot rename a folder" in failure.message


def test_uploads_have_equal_parts_and_no_checksum(job, s3, intercept):
    parts, headers = [], set()
    intercept(lambda operation, arguments: operation == "UploadPart" and parts.append(len(arguments["Body"])))
    path = resolve(f"{s3}/shard", job.assignment())
    path.fs.connect().meta.events.register("before-send.s3", lambda request, **_: headers.update(request.headers))
    with open_durably(path) as writer:
        for size in (64, 40, 3):
            writer.write(bytes(size * MIB))

    assert parts == [50 * MIB, 50 * MIB, 7 * MIB]
    assert "Authorization" in headers
    assert not [name for name in headers if "checksum" in name.lower() or "trailer" in name.lower()]


def test_the_prepare_pod_asks_for_the_disk_that_the_model_needs_before_it_downloads(
    job, hub, s3, monkeypatch, tmp_path
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = files_of(job.model)
    hub.push("acme/tiny", files)
    assignment = job.assignment(pairs(2), model={"uri": "hf://acme/tiny"}, output={"uri": s3})
    monkeypatch.setenv(DISK_VARIABLE, "1")
    needed = prepare_stage(assignment, in_pod=True).failure.disk_bytes
    assert (needed, "model.safetensors" in hub.downloads) == (sum(map(len, files.values())), False)

    monkeypatch.setenv(DISK_VARIABLE, str(needed))
    scratch_bytes = prepare_stage(assignment, in_pod=True).facts.scratch_bytes
    trainers_disk = tmp_path / "trainer"
    trainers_disk.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(trainers_disk))
    open_prepared(assignment)
    copies = [file for file in trainers_disk.rglob("*") if file.is_file()]
    assert scratch_bytes == sum(file.stat().st_size for file in copies)


def test_the_operator_knows_the_hubs_rate_limit_by_the_trainers_message(job, hub):
    hub.failures += [429] * 20
    outcome = prepare_stage(job.assignment(pairs(2), model={"uri": "hf://acme/tiny"}))
    world = World(maxRestarts=0).settle()
    world.exit(world.child, outcome)

    assert world.settle().state == ("Restarting", "StorageUnavailable")
