"""Publishing through the hub's own client, to a stand-in for the hub."""

import hashlib

import pytest
from huggingface_hub import constants

from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.publishing.hub_target import _may_create
from finetune_trainer.publishing.targets import check_target, publish
from support.hub import TOKEN, TOKEN_WITHOUT_ACCESS, hub  # noqa: F401
from support.results import finished_output, model_files, refusal

REPO = "owner/tuned"
TARGET = f"hf://{REPO}"
OLD = {".gitattributes": b"rules", "config.json": b"old", "model-00001-of-00002.safetensors": b"old weights"}


def push(output, overwrite=False):
    return publish(output, TARGET, overwrite=overwrite, if_worse=False)


def held(mock):
    return {name: content for name, content in mock.files(REPO).items() if name != ".gitattributes"}


@pytest.fixture
def mock(hub, monkeypatch):  # noqa: F811
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    return hub


@pytest.fixture
def output(tmp_path):
    return finished_output(tmp_path / "output")


def test_a_new_repository_is_private_and_gets_one_commit_however_often_it_is_published(mock, output):
    check_target(TARGET, overwrite=False)
    assert mock.revisions == {}

    published = push(output)

    assert held(mock) == model_files()
    assert mock.private == {REPO}
    assert published.commit == mock.revisions[REPO]["main"][0]
    check_target(TARGET, overwrite=False, output=output)
    assert push(output) == published
    assert len(mock.commits) == 1
    assert "base: hf://owner/base" in mock.commits[0]["description"]


def test_an_output_on_s3_is_streamed(mock, s3):
    push(finished_output(resolve_mounted(s3, {}, {})))

    assert held(mock) == model_files()


@pytest.mark.parametrize("old", [OLD, model_files(seed=1), model_files() | {"config.json": b"[ ]"}])
def test_another_model_is_replaced_only_with_consent_and_then_whole(mock, output, old):
    mock.push(REPO, old)

    assert refusal(check_target, TARGET, overwrite=False, output=output).startswith("PublishConflict")
    assert "--overwrite" in refusal(push, output)
    assert mock.files(REPO) == old

    check_target(TARGET, overwrite=True)
    push(output, overwrite=True)
    assert held(mock) == model_files()
    assert len(mock.commits) == 1


def test_a_commit_that_is_made_during_the_upload_is_kept(mock, output, monkeypatch):
    write = mock.write

    def with_a_rival(path, *rest):
        if "preupload" in path:
            mock.push(REPO, OLD)
        return write(path, *rest)

    monkeypatch.setattr(mock, "write", with_a_rival)

    assert refusal(push, output).startswith("PublishConflict")
    assert mock.files(REPO) == OLD


def test_a_file_that_the_hub_leaves_out_is_noticed(mock, output):
    mock.push(REPO, {".gitignore": b"model.safetensors"})

    assert "differs from the files that were sent" in refusal(push, output, overwrite=True)
    push(output, overwrite=True)
    assert held(mock) == model_files()


@pytest.mark.parametrize("lost", ["repos/create", "large-files", "commit/main"])
def test_a_lost_answer_is_retried(mock, output, lost):
    mock.lost_answers = [lost]

    published = push(output)

    assert mock.lost_answers == []
    assert (held(mock), len(mock.commits)) == (model_files(), 1)
    assert published.commit == mock.revisions[REPO]["main"][0]


def test_a_hub_that_stays_down_fails_the_publishing(mock, output):
    mock.failures = [503] * 99

    assert refusal(push, output).startswith("PublishFailed: cannot reach the hub (HTTP 503)")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("token", ["", "hf_expired", TOKEN_WITHOUT_ACCESS])
def test_a_token_that_may_not_write_is_refused_before_training(mock, monkeypatch, token, exists):
    monkeypatch.setenv("HF_TOKEN", token)
    if exists:
        mock.push(REPO, {})

    refused = refusal(check_target, TARGET, overwrite=True)

    assert refused.startswith("AccessDenied")
    assert "HF_TOKEN" in refused
    assert "hf_" not in refused


def test_where_a_token_may_create_a_repository():
    def owners(token):
        account = {"name": "Ada", "orgs": [{"name": "team", "roleInOrg": "read"}], "auth": {"accessToken": token}}
        return [owner for owner in ("ada", "team", "others") if _may_create(account, owner)]

    def scoped(permission, **entity):
        return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": entity, "permissions": [permission]}]}}

    assert owners({"role": "write"}) == ["ada", "team"]
    assert owners(scoped("repo.write", name="Ada")) == ["ada"]
    assert owners(scoped("repo.contribute.write", name="team")) == ["team"]
    assert owners(scoped("repo.write", _id="1")) == ["ada", "team", "others"]
    assert owners(scoped("repo.content.read", name="team")) == owners({"role": "fineGrained"}) == []


def test_an_upload_through_xet_arrives_and_its_failure_shows_no_url(mock, output, tmp_path, monkeypatch):
    """Xet is the real hub's default. Its client can keep the storage in a folder."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    weights = model_files()["model.safetensors"]
    mock.large_files[hashlib.sha256(weights).hexdigest()] = weights

    mock.xet_storage = f"{constants.ENDPOINT}/signed"
    refused = refusal(push, output)
    assert refused.startswith("PublishFailed: the hub did not take the files")
    assert "signed" not in refused

    mock.xet_storage = f"local://{tmp_path}/storage"
    push(output)
    assert any(weights in file.read_bytes() for file in (tmp_path / "storage").rglob("*") if file.is_file())


def test_changed_weights_are_not_sent(mock, output):
    (output / "model/model.safetensors").write_bytes(model_files(seed=1)["model.safetensors"])

    assert "has changed since it was exported" in refusal(push, output)
    assert mock.large_files == {}
