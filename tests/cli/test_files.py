"""Copying and reading through the pod's file server, which here runs as a process of this machine."""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from upath import UPath

from finetune_api.errors import ClusterError
from finetune_cli.cluster.options import Connection
from finetune_client.files import copying, messages, pod
from finetune_client.files.access import FileAccess
from finetune_client.files.folder import CHUNK_BYTES, DirectFolder, Entry
from finetune_client.files.remote_folder import RemoteFolder
from finetune_trainer.base.storage.locations import resolve_mounted
from support.commands import finetune
from support.records import run_record, step_metrics, write_run
from support.runs import TinyJob

FILES = {"empty": b"", "a b/$(é)*[1].csv": b"\0\r\n\xff", "a b/.hidden": b"x", "large": os.urandom(CHUNK_BYTES + 7)}


@contextmanager
def served(uri):
    command = [sys.executable, "-m", "finetune_client.files.server", messages.VERSION, str(uri)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def send(content):
            process.stdin.write(content)
            process.stdin.flush()

        folder = RemoteFolder(send, process.stdout)
        folder.process = process
        yield folder


@pytest.fixture(scope="module")
def server():
    with served("/") as folder:
        yield folder


@pytest.fixture
def claim(tmp_path, monkeypatch, server):
    """The folder behind every claim. The current folder is another."""
    claim = tmp_path / "claim"
    claim.mkdir()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    class InClaim(RemoteFolder):
        def _call(self, name, *arguments, **payload):
            if name not in ("append", "commit", "discard"):
                arguments = [str(claim / value) if isinstance(value, str) else value for value in arguments]
            return server._call(name, *arguments, **payload)

    monkeypatch.setattr(pod, "served_folder", contextmanager(lambda *_, writable: iter([InClaim(None, None)])))
    monkeypatch.setattr(Connection, "open", lambda *_: type("Client", (), {"cluster": None}))
    return claim


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_folder_goes_in_and_comes_back_whole_with_its_checksums(claim, tmp_path):
    source = write(tmp_path / "data", FILES | {".work/cache": b"left out"})

    code, printed, _ = finetune("cp", source, "pvc://work/in/data")
    assert (code, read(claim / "in/data")) == (0, FILES)
    assert f"{hashlib.sha256(FILES['large']).hexdigest()}  pvc://work/in/data/large" in printed.splitlines()
    assert "0 file(s), 0 bytes; 4 had the same content" in finetune("cp", source, "pvc://work/in/").err
    assert finetune("cp", "pvc://work/in/data/", ".").code == 0
    assert read(tmp_path / "here/data") == FILES


@pytest.mark.parametrize(
    ("target", "lands"), [("", "rows.csv"), ("/new/", "new/rows.csv"), ("/old", "old/rows.csv"), ("/b.csv", "b.csv")]
)
def test_where_a_file_lands(claim, tmp_path, target, lands):
    (claim / "old").mkdir()
    finetune("cp", write(tmp_path / "here", {"rows.csv": b"1"}) / "rows.csv", f"pvc://work{target}")
    assert read(claim) == {lands: b"1"}


def test_nothing_is_overwritten_unless_that_is_asked_for(claim, tmp_path):
    write(claim, {"out/a": b"new", "out/b": b"new"})
    mine = write(tmp_path / "out", {"b": b"old"})

    assert "pass --overwrite" in finetune("cp", "pvc://work/out", mine).err
    assert "choose another target" in finetune("cp", "pvc://work/out", mine / "b", "--overwrite").err
    assert read(mine) == {"b": b"old"}
    assert finetune("cp", "pvc://work/out", mine, "--overwrite").code == 0
    assert read(mine) == read(claim / "out")


ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a", "additional_chat_templates/t.jinja": b"t"}
MODEL = {"config.json": b"{}", "model.safetensors": b"new", "tokenizer.json": b"new"}


def test_a_model_that_is_copied_over_another_loads_as_the_copy_and_nothing_is_lost(claim, tmp_path):
    target = write(claim / "served", ADAPTER | {"notes.txt": b"mine"})
    source = write(tmp_path / "model", MODEL)

    assert "adapter_config.json belongs to another model" in finetune("cp", source, "pvc://work/served").err
    code, _, notes = finetune("cp", source, "pvc://work/served", "--overwrite")
    (kept,) = (target / ".replaced").iterdir()
    assert (code, read(kept)) == (0, ADAPTER)
    assert f"is now pvc://work/served/.replaced/{kept.name}/adapter_config.json" in notes
    shutil.rmtree(kept)
    assert read(target) == MODEL | {"notes.txt": b"mine"}


def test_a_copy_over_a_model_that_is_cut_off_does_not_load_and_can_be_finished(claim, tmp_path, monkeypatch):
    target = write(tmp_path / "model", MODEL | {"model.safetensors": b"old", "tokenizer.json": b"old"})
    write(claim / "model", MODEL)
    commit = DirectFolder.commit
    with monkeypatch.context() as patch:
        patch.setattr(DirectFolder, "commit", lambda own, hashed: own._target.suffix != ".json" and commit(own, hashed))
        assert finetune("cp", "pvc://work/model", target, "--overwrite").code != 0

    assert read(target) == {"model.safetensors": b"new", "tokenizer.json": b"old"}
    assert finetune("cp", "pvc://work/model", target, "--overwrite").code == 0
    assert read(target) == MODEL


@pytest.mark.parametrize(("data_hash", "code"), [("same", 0), ("other", 2)])
def test_an_output_is_not_copied_over_the_checkpoints_of_another_run(claim, tmp_path, data_hash, code):
    record = '{"modelHash": "m", "dataHash": "%s", "starts": [{"time": "t"}]}'
    write(claim / "out", {"run.json": (record % data_hash).encode()})
    target = write(tmp_path / "out", {"run.json": (record % "same").encode(), "checkpoints/step-9/manifest.json": b""})
    before = read(target)

    assert (finetune("cp", "pvc://work/out", target, "--overwrite").code, read(target)) == (code, before)


@pytest.mark.parametrize("is_upload", [True, False])
@pytest.mark.parametrize("link", ["source/link", "source/inner/file", "target/inner"])
def test_a_link_that_leaves_its_folder_is_refused(claim, tmp_path, is_upload, link):
    private = write(tmp_path / "private", {"file": b"private"})
    source, target = (tmp_path / "a", claim / "a") if is_upload else (claim / "a", tmp_path / "a")
    write(source, {"inner/rows.csv": b"1"})
    target.mkdir()
    side, _, name = link.partition("/")
    ({"source": source, "target": target}[side] / name).symlink_to(private / "file" if "file" in name else private)

    code, _, error = finetune("cp", *((source, "pvc://work/a") if is_upload else ("pvc://work/a", target)))
    assert (code, "outside its folder" in error) == (2, True)
    assert (read(private), [name for name in read(target) if name != "inner/file"]) == ({"file": b"private"}, [])


def test_a_link_is_followed_inside_its_folder_and_in_the_hubs_cache_but_not_out_of_an_output(claim, tmp_path):
    repository = write(tmp_path / "models--a--b", {"blobs/1": b"blob", "snapshots/c/own": b"own"})
    (repository / "snapshots/c/weights").symlink_to("../../blobs/1")
    (repository / "snapshots/c/alias").symlink_to("own")
    assert finetune("cp", repository / "snapshots/c", "pvc://work/base").code == 0
    assert read(claim / "base") == {"weights": b"blob", "own": b"own", "alias": b"own"}

    (write(claim / "out", {"run.json": b"{}", "metrics.jsonl": b""}) / "model").symlink_to("../base")
    assert "outside its folder" in finetune("cp", "pvc://work/out/model", "copy").err
    assert "leads out of that output" in finetune("export", "pvc://work/out", "--to", "copy").err


@pytest.mark.parametrize("name", ["..", "../beside", "/absolute"])
def test_a_listing_cannot_name_a_file_outside_the_target(claim, monkeypatch, name):
    write(claim, {"data/file": b"x"})
    monkeypatch.setattr(RemoteFolder, "children", lambda *_: [Entry(name, "file", 1)])
    assert "is not a name inside it" in finetune("cp", "pvc://work/data", "copy").err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["pvc://work/modle", "x"], "does not exist; beside it are broken, model"),
        (["pvc://work/broken", "x"], "nor a link to one"),
        (["pvc://work/../x", "x"], "must not contain '..'"),
        (["absent.csv", "pvc://work/"], "absent.csv does not exist"),
        (["s3://bucket/key", "x"], "not supported here"),
        (["a", "b"], "both paths are local"),
    ],
)
def test_a_copy_that_cannot_work_is_refused(claim, arguments, complaint):
    write(claim, {"model/config.json": b"{}", "broken/file": b""})
    (claim / "broken/link").symlink_to("nowhere")
    code, _, error = finetune("cp", *arguments)
    assert (code, complaint in error) == (2, True)


@pytest.mark.parametrize("side", [DirectFolder, RemoteFolder])
def test_bytes_that_are_damaged_on_the_way_never_get_the_files_name(claim, tmp_path, monkeypatch, side):
    write(claim, {"theirs": b"abc"})
    here = write(tmp_path / "here", {"mine": b"abc"})
    append = side.append
    monkeypatch.setattr(side, "append", lambda folder, content: append(folder, content.upper()))

    arguments = ("mine", "pvc://work/copy") if side is RemoteFolder else ("pvc://work/theirs", "copy")
    assert "does not match the source's SHA-256" in finetune("cp", *arguments).err
    assert (list(read(claim)), list(read(here))) == (["theirs"], ["mine"])


def test_a_connection_that_breaks_leaves_no_draft(tmp_path):
    with served(tmp_path) as folder:
        folder.begin("half")
        folder.append(b"x")
        folder.process.stdin.close()
        folder.process.wait()
        folder._send = lambda content: None
        with pytest.raises(ClusterError, match="lost the connection"):
            folder.append(b"y")
    assert read(tmp_path) == {}


@pytest.mark.slow
def test_an_output_on_s3_is_served_like_a_claim(tmp_path, s3):
    def copy(source, target):
        for file in copying.plan_copy(source, target, overwrite=False).copies:
            copying.copy_file(file, lambda size: None)

    here = copying.Place(DirectFolder(UPath(tmp_path)), "", "here")
    write(tmp_path / "data", FILES)
    with served(f"{s3}/output") as bucket:
        copy(here / "data", copying.Place(bucket, "data", "job://a/data"))
        copy(copying.Place(bucket, "", "job://a"), here / "back")
    assert read(tmp_path / "back/data") == FILES


@pytest.mark.slow
def test_an_output_on_s3_is_listed_and_deleted(s3, s3_server):
    bucket, mine = s3_server.files, [f"{s3}/out-2/model/config.json", f"{s3}/out/checkpoints/mine"]
    for name, content in read(Path(__file__).parents[1] / "trainer/output/format_1/full-output").items():
        bucket.pipe_file(f"{s3}/out/{name}", content)
    bucket.pipe(dict.fromkeys(mine, b"mine"))

    assert finetune("ls", s3).out.splitlines()[1].split()[:3] == [f"{s3}/out", "full", "3/4"]
    assert finetune("rm", f"{s3}/out", "--yes").code == 0
    assert [f"s3://{key}" for key in sorted(bucket.find(s3))] == mine


@pytest.mark.slow
def test_check_and_report_read_a_claim_as_they_read_a_folder(claim):
    job = TinyJob.create(claim).variant(
        "in-claim", model={"uri": "pvc://work/base"}, dataset={"uri": "pvc://work/*.jsonl"}
    )
    write_run(claim / "out", run_record(), [step_metrics(1)])

    for command in (["check", "-f", job.manifest], ["report", "pvc://work/out"]):
        through_pod, mounted = (
            finetune(*command, "-o", "json"),
            finetune(*command, "-o", "json", "--mount", f"work={claim}"),
        )
        assert through_pod[:2] == (0, mounted.out)


def test_without_a_cluster_the_message_names_both_ways():
    code, _, error = finetune("report", "pvc://work/out")
    assert (code, "pass --mount work=FOLDER, or reach it in a cluster" in error) == (2, True)


def test_an_output_is_listed_and_deleted_through_the_pod(claim, monkeypatch):
    write_run(claim / "runs/out", run_record(), [step_metrics(1)])
    write(claim / "runs/out", {"mine": b""})
    monkeypatch.setattr("finetune_client.output_users.users_of", lambda *_: iter([]))

    assert finetune("ls", "pvc://work/").out.splitlines()[1].split()[:3] == ["pvc://work/runs/out", "job", "1/4"]
    assert "pvc://work/runs was not deleted: it holds no run.json" in finetune("rm", "pvc://work/runs", "--yes").err
    assert (finetune("rm", "pvc://work/runs/out", "--yes").code, read(claim)) == (0, {"runs/out/mine": b""})


def test_two_clients_in_one_process_each_read_their_own_claim_of_one_name(tmp_path, monkeypatch):
    for namespace in ("a", "b"):
        write(tmp_path / namespace, {"file": namespace.encode()})
    serve = contextmanager(lambda namespace, *_, writable: iter([DirectFolder(UPath(tmp_path / namespace))]))
    monkeypatch.setattr(pod, "served_folder", serve)

    def read(access):
        return access.reading(lambda claims: resolve_mounted("pvc://work/file", claims, {}).read_text())

    with FileAccess(lambda: "a") as first:
        assert read(first) == "a"
        with FileAccess(lambda: "b") as second:
            assert (read(second), read(first)) == ("b", "a")
        assert read(first) == "a"
