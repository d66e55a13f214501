"""Publishing to a real registry, read back by skopeo."""

import json
import logging
import os
import tracemalloc

import pytest

from finetune_api.images import ImageAddress
from finetune_trainer.base.liveness import take_alive
from finetune_trainer.base.registry.credentials import find_login
from finetune_trainer.base.registry.manifests import digest_of
from finetune_trainer.base.registry.repository import ImageRepository
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.data.sources.image import ModelImage, user_image_cache
from finetune_trainer.publishing import layers
from finetune_trainer.publishing.targets import check_target, publish
from support.commands import finetune
from support.registry import PASSWORD, USER, docker_config, make_certificate, running_registry
from support.registry_fronts import dropping_proxy, fixed_answer, token_service
from support.results import finished_output, in_image, model_files, refusal


def push(output, target, overwrite=False, if_worse=False):
    return publish(output, target, overwrite=overwrite, if_worse=if_worse)


def log_in(monkeypatch, folder, config):
    (folder / "config.json").write_text(config)
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))


@pytest.fixture
def target(registry):
    return f"{registry.new_repository()}:v1"


@pytest.fixture
def output(tmp_path):
    return finished_output(tmp_path / "output", submitter="ada", model_commit="abc")


def test_the_image_holds_the_exported_files_and_their_provenance(registry, output, target):
    (output / "model/notes.txt").write_text("A user's own file stays here.")
    take_alive()

    published = push(output, target)

    assert take_alive()
    assert registry.files(target) == in_image(model_files())
    assert published.digest == digest_of(registry.skopeo("inspect", "--raw", target))
    assert json.loads(registry.skopeo("inspect", target))["Os"] == "linux"
    said = {key.removeprefix("finetune.dev/"): own for key, own in registry.manifest(target)["annotations"].items()}
    assert said.items() >= {"job": "job", "submitter": "ada", "base": "hf://owner/base", "base-revision": "abc"}.items()
    assert "fell from 2 to 1" in said["verdict"]


def test_an_output_on_s3_gives_the_same_image(registry, output, target, s3):
    remote = finished_output(resolve_mounted(s3, {}, {}), submitter="ada", model_commit="abc")

    assert push(remote, target).digest == push(output, f"{registry.new_repository()}:v1").digest


def test_a_second_version_uploads_only_the_files_that_differ(registry, output, target, tmp_path, caplog):
    push(output, target)
    second = finished_output(tmp_path / "second", model_files(seed=1))
    os.utime(second / "model/config.json", (1, 1))
    (second / "model/tokenizer.json").chmod(0o600)

    caplog.clear()
    with caplog.at_level(logging.INFO):
        push(second, target.replace(":v1", ":v2"))

    assert [line for line in caplog.messages if "Uploaded" in line] == ["Uploaded model.safetensors"]
    assert registry.files(target.replace(":v1", ":v2")) == in_image(model_files(seed=1))


def test_more_files_than_a_runtime_takes_layers_share_them(registry, output, target, monkeypatch):
    monkeypatch.setattr(layers, "MAX_LAYERS", 2)

    push(output, target)

    assert len(registry.manifest(target)["layers"]) == 2
    assert registry.files(target) == in_image(model_files())


def test_a_tag_is_replaced_only_with_consent_but_the_same_result_needs_none(registry, output, target, tmp_path):
    other = finished_output(tmp_path / "other", model_files(seed=1))
    first = push(output, target)

    assert push(output, target) == first
    check_target(target, overwrite=False, output=output)
    check_target(target, overwrite=True)
    for refused in (
        refusal(push, other, target),
        refusal(check_target, target, overwrite=False, output=other),
        refusal(check_target, target, overwrite=False, output=output.with_name("new")),
    ):
        assert refused.startswith("PublishConflict")
        assert "spec.output.overwritePublished or pass --overwrite" in refused
    assert registry.files(target) == in_image(model_files())

    assert push(other, target, overwrite=True) != first
    assert registry.files(target) == in_image(model_files(seed=1))


def test_a_tag_that_is_set_during_the_upload_is_kept(registry, output, target, tmp_path, monkeypatch):
    other, push_blob = finished_output(tmp_path / "other", model_files(seed=1)), ImageRepository.push_blob

    def after_the_other(repository, blob):
        monkeypatch.setattr(ImageRepository, "push_blob", push_blob)
        push(other, target)
        return push_blob(repository, blob)

    monkeypatch.setattr(ImageRepository, "push_blob", after_the_other)

    assert refusal(push, output, target).startswith("PublishConflict")
    assert registry.files(target) == in_image(model_files(seed=1))


def test_checking_a_target_leaves_nothing(registry, target):
    check_target(target, overwrite=False)

    (stored,) = (registry.folder / "storage").rglob(target.rpartition("/")[2].removesuffix(":v1"))
    # This registry keeps the state of its hash even for a cancelled upload.
    assert [path for path in stored.rglob("*") if path.is_file() and "hashstates" not in path.parts] == []


def test_dropped_uploads_are_retried_in_flat_memory(registry, tmp_path, monkeypatch):
    files = model_files(size=24 * 2**20)
    output = finished_output(tmp_path / "output", files)
    with dropping_proxy(registry) as proxy:
        log_in(monkeypatch, tmp_path, docker_config(proxy.host))
        proxy.drops = [0] * 9
        assert refusal(push, output, f"oci://{proxy.host}/dropped:v1").startswith("PublishFailed: the registry")
        proxy.drops = [0, 2**20, 2**23]
        tracemalloc.start()
        try:
            push(output, f"oci://{proxy.host}/dropped:v1")
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()

    assert proxy.drops == []
    assert peak < 8 * 2**20
    assert registry.files(f"oci://{registry.host}/dropped:v1") == in_image(files)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lambda host: docker_config(host, password="wrong-secret"), "the login was refused"),
        (lambda host: docker_config("other.example", password="wrong-secret"), "no login was found"),
        (lambda host: json.dumps({"auths": {host: {"auth": "wrong-secret"}}}), "cannot read a login"),
        (lambda host: json.dumps({"credsStore": "absent"}), "docker-credential-absent"),
    ],
)
def test_a_bad_login_is_refused_and_never_shown(registry, output, target, tmp_path, monkeypatch, caplog, config, words):
    log_in(monkeypatch, tmp_path, config(registry.host))
    caplog.set_level(logging.DEBUG)

    said = refusal(check_target, target, overwrite=False), refusal(push, output, target)

    assert all(each.startswith("AccessDenied") and words in each for each in said)
    encoded = json.loads(docker_config("host", password="wrong-secret"))["auths"]["host"]["auth"]
    assert not any(secret in f"{said}{caplog.text}" for secret in ("wrong-secret", encoded))


def test_a_login_is_found_in_each_form_that_docker_and_kubernetes_write(tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\necho "{\\"Username\\": \\"$(cat)\\", \\"Secret\\": \\"s\\"}"\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    keys = ("https://index.docker.io/v1/", "https://a.example", "a.example/team", "a.example:5000")
    logins = {key: {"username": key, "password": "p"} for key in keys}
    log_in(monkeypatch, tmp_path, json.dumps({"auths": logins, "credHelpers": {"b.example": "test"}}))

    images = [("docker.io", "x/y"), ("a.example", "teams/y"), ("a.example", "team/y"), ("a.example:5000", "y")]
    assert [find_login(*image) for image in images] == [(key, "p") for key in keys]
    assert find_login("b.example", "y") == ("b.example", "s")
    assert find_login("c.example", "y") is None


@pytest.mark.parametrize(
    ("entries", "is_found"),
    [
        ({"https://EU.example:443/v2/team/": {"auth": "Y2k6cHc="}}, True),
        ({"*.example": {"auth": "Y2k6cHc"}}, True),
        ({"*.example": {"auth": "YTpi"}, "eu.example": {"auth": "Y2k6cHcK"}, "https://eu.example": {}}, True),
        ({key: {"auth": "Y2k6cHc="} for key in ("*", "eu.example:5000", "eu.example.org", "eu.example/te")}, False),
        (None, False),
    ],
)
def test_a_login_that_was_written_by_hand_is_found_for_its_own_registry_only(tmp_path, monkeypatch, entries, is_found):
    log_in(monkeypatch, tmp_path, json.dumps({"auths": entries, "credHelpers": None}))

    assert find_login("eu.example", "team/model") == (("ci", "pw") if is_found else None)


@pytest.mark.parametrize("status", [202, 307])
def test_the_login_does_not_follow_an_upload_or_a_redirect_to_another_server(tmp_path, monkeypatch, status):
    with (
        fixed_answer(200, {}) as (other, leaked),
        fixed_answer(status, {"Location": f"http://{other}/blob"}) as (host, logins),
    ):
        log_in(monkeypatch, tmp_path, docker_config(host))
        refusal(check_target, f"oci://{host}/model:v1", overwrite=False)

    assert (any(logins), leaked) == (True, [None])


def test_a_registry_that_wants_tokens(registry, output, tmp_path, monkeypatch):
    with token_service(tmp_path) as tokens, running_registry(tmp_path / "own", auth=tokens.settings) as own:
        target = f"{own.new_repository()}:v1"
        log_in(monkeypatch, tmp_path, docker_config(own.host, password="wrong"))
        assert "the login was refused" in refusal(check_target, target, overwrite=False)
        log_in(monkeypatch, tmp_path, json.dumps({"auths": {own.host: {"username": USER, "password": PASSWORD}}}))
        tokens.failures = [503]
        push(output, target)
        log_in(monkeypatch, tmp_path, json.dumps({"auths": {own.host: {"auth": "MDo=", "identitytoken": "wrong"}}}))
        assert "the login was refused" in refusal(check_target, target, overwrite=True)
        log_in(monkeypatch, tmp_path, json.dumps({"auths": {own.host: {"auth": "MDo=", "identitytoken": PASSWORD}}}))
        check_target(target, overwrite=True)

        log_in(monkeypatch, tmp_path, "{}")
        assert "no login was found to push" in refusal(check_target, target, overwrite=True)
        pulled = ModelImage(target, "main").fetch(user_image_cache(), weights=True)
        assert (pulled / "model.safetensors").read_bytes() == model_files()["model.safetensors"]


def test_away_from_loopback_only_https_with_a_trusted_certificate_is_used(registry, output, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageAddress, "is_on_loopback", False)
    monkeypatch.setenv("no_proxy", "*")
    for variable in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(variable, raising=False)
    assert "does not speak HTTPS" in refusal(push, output, f"{registry.new_repository()}:v1")

    tls = make_certificate(tmp_path)
    with running_registry(tmp_path / "own", tls=tls) as own:
        target = f"{own.new_repository()}:v1"
        log_in(monkeypatch, tmp_path, own.docker_config)
        assert "set SSL_CERT_FILE" in refusal(push, output, target)
        monkeypatch.setenv("SSL_CERT_FILE", str(tls[0]))
        push(output, target)
        assert own.files(target) == in_image(model_files())

    with token_service(tmp_path) as tokens, running_registry(tmp_path / "mixed", tls=tls, auth=tokens.settings) as own:
        log_in(monkeypatch, tmp_path, own.docker_config)
        assert "over plain HTTP" in refusal(push, output, f"{own.new_repository()}:v1")


def test_the_command_prints_the_digest_and_takes_consent_as_flags(registry, output, target, tmp_path):
    worse = finished_output(tmp_path / "worse", model_files(seed=1), loss_after=3.0)

    done = finetune("push", output, target)

    assert done.code == 0
    assert digest_of(registry.skopeo("inspect", "--raw", target)) in done.out
    assert "name the output first" in finetune("push", target, output).err
    assert "hf://owner/name" in finetune("push", output, "s3://bucket/model").err
    assert "--if-worse" in finetune("push", worse, target, "--overwrite").err
    assert "--overwrite" in finetune("push", worse, target, "--if-worse").err
    assert finetune("push", worse, target, "--if-worse", "--overwrite").code == 0
    assert registry.files(target) == in_image(model_files(seed=1))
