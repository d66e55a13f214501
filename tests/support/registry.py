"""A real OCI registry behind a login, and skopeo to read it. A test asks for the fixture `registry`."""

import base64
import json
import os
import shutil
import socket
import subprocess
import tarfile
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

USER = "publisher"
PASSWORD = "registry-test-password"
_BCRYPT_OF_PASSWORD = "$2b$04$k2yUWZzy9NTuRZBjuzFUKe00DmW28ZbTTZBZ4hERD6/ZTYYsfda2q"
_START_SECONDS = 60


@dataclass(frozen=True)
class Registry:
    host: str
    """The address and the port."""
    folder: Path

    @property
    def docker_config(self):
        """The content of a config.json, or of a kubernetes.io/dockerconfigjson Secret, that logs in."""
        return docker_config(self.host)

    def new_repository(self):
        return f"oci://{self.host}/team/{uuid.uuid4().hex[:8]}"

    def skopeo(self, command, *arguments):
        """Runs skopeo with the login. An oci:// argument names an image in this registry."""
        sides = ("src-", "dest-") if command == "copy" else ("",)
        options = [f"--{side}tls-verify=false" for side in sides]
        options += ["--authfile", self.folder / "docker/config.json"]
        names = [str(argument).replace("oci://", "docker://") for argument in arguments]
        arguments = [_program("skopeo"), "--insecure-policy", command, *options, *names]
        done = subprocess.run(arguments, capture_output=True, env=os.environ | {"XDG_DATA_HOME": str(self.folder)})
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def blob_file(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / "storage/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def manifest(self, image):
        return json.loads(self.skopeo("inspect", "--raw", image))

    def files(self, image):
        """Every file of the image by its path, such as models/config.json. skopeo checks the digests."""
        files = {}
        with tempfile.TemporaryDirectory() as scratch:
            self.skopeo("copy", image, f"dir:{scratch}")
            for layer in json.loads(Path(scratch, "manifest.json").read_text())["layers"]:
                with tarfile.open(Path(scratch, layer["digest"].removeprefix("sha256:"))) as archive:
                    files |= {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
        return files


def docker_config(host, user=USER, password=PASSWORD):
    return json.dumps({"auths": {host: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}})


@pytest.fixture(scope="session")
def registry_server(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def registry(registry_server, monkeypatch, tmp_path):
    """The shared registry. This process and its children are logged in to it, and have an empty cache of images."""
    monkeypatch.setenv("DOCKER_CONFIG", str(registry_server.folder / "docker"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("finetune_trainer.base.registry.repository.RETRY_SECONDS", (0, 0, 0))
    return registry_server


@contextmanager
def running_registry(folder, address="127.0.0.1", tls=None, auth=None):
    """Starts a registry on a free port of `address`.

    `tls` is the path of a certificate and that of its key. `auth` replaces that section of the registry's settings.
    """
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    server = Registry(f"{address}:{port}", folder)
    (folder / "docker").mkdir(parents=True)
    (folder / "docker/config.json").write_text(server.docker_config)
    (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
    settings = {
        "version": "0.1",
        "log": {"level": "warn"},
        "http": {"addr": server.host} | ({"tls": {"certificate": str(tls[0]), "key": str(tls[1])}} if tls else {}),
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "auth": auth or {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
    }
    (folder / "registry.yaml").write_text(json.dumps(settings))
    command = [_program("docker-registry"), "serve", folder / "registry.yaml"]
    with (folder / "registry.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OTEL_TRACES_EXPORTER": "none"})
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _listens(address, port):
            assert process.poll() is None, (folder / "registry.log").read_text()
            assert time.monotonic() < deadline, "the registry did not start"
            time.sleep(0.02)
        yield server
    finally:
        process.kill()
        process.wait()


def make_certificate(folder, address="127.0.0.1"):
    """Returns the paths of a certificate that is its own CA, and of its key."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests -keyout key.pem -out ca.pem"
    names = ["-addext", f"subjectAltName=IP:{address}"]
    subprocess.run(["openssl", *request.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder / "ca.pem", folder / "key.pem"


def _listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def _cache():
    return Path(os.environ.get("FINETUNE_CACHE", Path.home() / ".cache/finetune-operator"))


def _program(name):
    found = shutil.which(name) or shutil.which(name, path=f"{_cache()}/tools/bin:{_cache()}/debian/usr/bin")
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; `make test` installs it")
    return found
