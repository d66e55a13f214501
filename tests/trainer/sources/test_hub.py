"""Models and datasets from the hub, against a mock on loopback."""

import hashlib

import pytest
from upath import UPath

from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.checks.data import check_data
from finetune_trainer.data.sources import hub as client
from finetune_trainer.data.sources import model_identity
from finetune_trainer.data.sources.model_facts import read_model_facts
from finetune_trainer.launch.failures import describe
from finetune_trainer.preparation.prepare import prepare
from support.data import jsonl, pairs
from support.hub import TOKEN, TOKEN_WITHOUT_ACCESS, files_of
from support.records import run_record

MODEL = {"uri": "hf://acme/tiny"}
COMPANIONS = ["modeling_tiny.py", "preprocessor_config.json"]
NEEDED = ["config.json", "model.safetensors", *COMPANIONS, "tokenizer.json", "tokenizer_config.json"]
CLUTTER = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"]


@pytest.fixture
def commit(job, hub):
    job.assignment(pairs(2))
    return hub.push("acme/tiny", files_of(job.model) | dict.fromkeys(CLUTTER + COMPANIONS, b"unused"))


def test_only_the_needed_files_are_fetched_and_only_once(job, hub, commit):
    prepared = job.prepare(model=MODEL)
    asked = len(hub.requests)
    job.prepare(model=MODEL)

    assert sorted(hub.downloads) == NEEDED
    assert len(hub.requests) == asked
    assert (prepared.model_commit, job.output / ".work" in prepared.model_dir.parents) == (commit, True)


def test_a_local_run_asks_the_hub_again_only_for_files_that_it_lacks(job, hub, commit):
    model_dir = job.prepare(model=MODEL, owner="local").model_dir
    hub.requests.clear()

    assert job.prepare(model=MODEL, owner="local").model_commit == commit
    assert hub.requests == []

    (model_dir / "tokenizer_config.json").unlink()
    job.prepare(model=MODEL, owner="local")
    assert (model_dir / "tokenizer_config.json").exists()


def test_bad_rows_are_refused_before_the_model_is_asked_for(job, hub, commit):
    assert job.refusal([{"a": "A", "b": "B"}], model=MODEL).field == "spec.dataset.columns"
    assert hub.requests == []


def test_code_is_fetched_when_it_is_trusted(job, commit):
    assert (job.prepare(model=MODEL | {"trustRemoteCode": True}).model_dir / "modeling_tiny.py").exists()


@pytest.mark.parametrize("owner", ["local", "job-uid"])
def test_an_output_keeps_its_commit_when_the_branch_moves(job, hub, commit, owner):
    job.prepare(model=MODEL, owner=owner)
    newer = hub.push("acme/tiny", files_of(job.model))

    assert job.prepare(model=MODEL, owner=owner).model_commit == commit
    assert job.prepare(model=MODEL, owner=owner, output={"uri": "pvc://data/other"}).model_commit == newer


def test_a_stored_run_keeps_its_commit_without_work(job, hub, commit):
    assignment = job.assignment(model=MODEL)
    run = run_record(assignment.spec, model_commit=commit, token_rules=2)
    hub.push("acme/tiny", files_of(job.model))

    assert prepare(assignment, run).model.commit == commit


def test_fresh_weights_are_known_by_the_hubs_hash_and_changed_ones_by_their_own(job, hub, commit, monkeypatch):
    read, sha256_of = [], model_identity.sha256_of
    monkeypatch.setattr(model_identity, "sha256_of", lambda file: read.append(file.name) or sha256_of(file))
    prepared = job.prepare(model=MODEL)
    weights = prepared.model_dir / "model.safetensors"

    assert "model.safetensors" not in read
    assert prepared.base.files["model.safetensors"].sha256 == hashlib.sha256(weights.read_bytes()).hexdigest()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert job.prepare(model=MODEL).base.files["model.safetensors"].sha256 == sha256_of(UPath(weights))


def test_a_model_that_was_cached_without_companions_gets_its_other_files_and_needs_no_hub(job, hub, commit, caplog):
    model_dir = job.prepare(model=MODEL).model_dir
    for name in (".companions", *COMPANIONS):
        (model_dir / name).unlink()
    hub.downloads.clear()
    hub.failures += [503] * 4

    job.prepare(model=MODEL)
    assert "may lack the base's processor files" in caplog.text
    job.prepare(model=MODEL)
    assert sorted(hub.downloads) == [name for name in COMPANIONS if (model_dir / name).exists()] == COMPANIONS


def test_jobs_that_share_a_cache_download_once(job, hub, commit):
    for output in ("one", "two"):
        prepared = job.prepare(model=MODEL | {"cacheUri": "pvc://data/cache"}, output={"uri": f"pvc://data/{output}"})

    assert sorted(hub.downloads) == NEEDED
    assert job.folder / "cache" in prepared.model_dir.parents


def test_check_and_plan_download_no_weights(job, hub, commit):
    facts = read_model_facts(ModelSpec(**MODEL), {})
    report = check_data(job.assignment(model=MODEL), samples=0)

    assert (facts.commit, facts.parameters, report.facts.examples) == (commit, (512 + 32) * 16, 2)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("token", "words"),
    [(None, "is gated; set HF_TOKEN"), ("hf_expired", "rejected HF_TOKEN"), (TOKEN_WITHOUT_ACCESS, "accept its terms")],
)
def test_a_gated_model_says_what_is_missing_without_retries_or_the_token(job, hub, commit, monkeypatch, token, words):
    hub.gated.add("acme/tiny")
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    error = job.refusal(model=MODEL)

    assert (error.reason, words in error.message, "hf_" in error.message) == (Reason.ACCESS_DENIED, True, False)
    assert len(hub.requests) == len(set(hub.requests))


def test_a_token_opens_a_gated_model_and_is_written_nowhere(job, hub, commit, monkeypatch, caplog):
    hub.gated.add("acme/tiny")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    caplog.set_level("INFO")

    assert job.prepare(model=MODEL).model_commit == commit
    assert TOKEN not in caplog.text
    assert not [file for file in job.folder.rglob("*") if file.is_file() and TOKEN.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("model", "field"),
    [
        ({"uri": "hf://acme/absent"}, "spec.model.uri"),
        ({"uri": "hf://acme/tiny/tree/main"}, "spec.model.uri"),
        (MODEL | {"revision": "v9"}, "spec.model.revision"),
    ],
)
@pytest.mark.parametrize("owner", ["local", "job-uid"])
def test_a_missing_model_names_the_field(job, commit, model, field, owner):
    error = job.refusal(model=model, owner=owner)

    assert (error.reason, error.field) == (Reason.MODEL_NOT_FOUND, field)


def test_a_flaky_hub_is_asked_again(job, hub, commit):
    hub.failures += [503, 429, 500]

    assert job.prepare(model=MODEL).model_commit == commit


def test_a_hub_that_stays_down_is_a_failure_worth_retrying(job, hub, commit):
    hub.failures += [503] * 9

    assert job.refusal(model=MODEL).reason == Reason.STORAGE_UNAVAILABLE


def test_a_local_run_uses_its_cached_model_while_the_hub_is_down(job, hub, commit):
    job.prepare(model=MODEL, owner="local")
    hub.failures += [503] * 99

    assert job.prepare(model=MODEL, owner="local", output={"uri": "pvc://data/other"}).model_commit == commit
    assert read_model_facts(ModelSpec(**MODEL), {}).commit == commit


@pytest.mark.parametrize("owner", ["local", "job-uid"])
def test_a_hub_dataset_is_fetched_by_file_folder_glob_or_revision(job, hub, owner):
    files = {f"data/{name}.jsonl": jsonl([{"text": name}] * 2).encode() for name in ("train-0", "train-1", "test-0")}
    old = hub.push("datasets/acme/rows", {"rows.jsonl": jsonl(pairs(7)).encode(), "README.md": b"About"})
    hub.push("datasets/acme/rows", files)

    def rows(address):
        return job.prepare(owner=owner, dataset={"uri": f"hf://datasets/acme/rows{address}"}).facts.data.rows

    assert (rows("/data/train*"), rows("/data/train*"), rows(f"@{old}")) == (4, 4, 7)
    assert sorted(hub.downloads) == ["README.md", "data/train-0.jsonl", "data/train-1.jsonl", "rows.jsonl"]
    assert rows("/data/test-0.jsonl") == 2
    assert "several splits" in job.refusal(dataset={"uri": "hf://datasets/acme/rows"}).message
    assert job.refusal(dataset={"uri": "hf://datasets/acme/absent"}).reason == Reason.DATASET_NOT_FOUND


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet"])
def test_the_hubs_own_copy_of_a_scripted_dataset_can_be_named(job, hub, revision):
    hub.push("datasets/acme/rows", {"rows.py": b"raise SystemExit"})
    sizes = {"north/train/0000.jsonl": 3, "north/test/0000.jsonl": 1, "south/train/0000.jsonl": 5}
    files = {name: jsonl(pairs(size)).encode() for name, size in sizes.items()}
    hub.push("datasets/acme/rows", files, branch="refs/convert/parquet")
    uri = f"hf://datasets/acme/rows@{revision}"

    assert "add @refs/convert/parquet" in job.refusal(dataset={"uri": "hf://datasets/acme/rows"}).message
    assert "choose one of north, south" in job.refusal(dataset={"uri": uri}).message
    assert job.prepare(dataset={"uri": uri, "subset": "north"}).facts.data.rows == 3
    assert job.prepare(dataset={"uri": f"{uri}/south/train"}).facts.data.rows == 5


def test_only_the_files_that_max_rows_needs_are_downloaded(job, hub):
    hub.push("datasets/acme/rows", {f"train-{n}.jsonl": jsonl(pairs(3 * n + 3)[-3:]).encode() for n in range(5)})

    assert job.prepare(dataset={"uri": "hf://datasets/acme/rows", "maxRows": 4}).facts.data.rows == 4
    assert hub.downloads == ["train-0.jsonl", "train-1.jsonl"]


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(client.time, "sleep", seconds.append)
    return seconds


@pytest.mark.parametrize("headers", [{"Retry-After": "70"}, {"RateLimit": '"api";r=0;t=70'}])
def test_a_request_to_wait_is_obeyed(job, hub, commit, waits, headers):
    hub.failures, hub.failure_headers = [429], headers

    assert job.prepare(model=MODEL).model_commit == commit
    assert waits == [70]


def test_a_limit_that_outlasts_the_longest_wait_names_the_token(job, hub, commit, waits):
    hub.failures, hub.failure_headers = [429], {"Retry-After": "86400"}
    error = job.refusal(model=MODEL)

    assert (error.reason, waits) == (Reason.STORAGE_UNAVAILABLE, [])
    assert describe(error, "preparing").retry_after_seconds == 86400
    assert "HTTP 429" in error.message
    assert "HF_TOKEN" in error.message


def test_a_repository_is_listed_to_its_last_page(job, hub, commit):
    hub.page_size = 5
    hub.push(
        "datasets/acme/large", {f"data/{number}.jsonl": jsonl([row]).encode() for number, row in enumerate(pairs(12))}
    )

    prepared = job.prepare(model=MODEL, dataset={"uri": "hf://datasets/acme/large"})
    assert prepared.facts.data.rows == 12
    assert sorted(name for name in hub.downloads if not name.startswith("data/")) == NEEDED


def test_a_mirror_that_cannot_list_files_is_named(job, hub, commit):
    hub.has_tree = False

    assert "must serve the tree API" in job.refusal(model=MODEL).message
