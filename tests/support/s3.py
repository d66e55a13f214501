"""A real S3 server, SeaweedFS, on loopback. A test asks for the fixture `s3`."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import s3fs

ACCESS_KEY = "test-access-key"
SECRET_KEY = "test-secret-key"
_START_SECONDS = 180
_PORTS = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    tls_endpoint: str
    certificate: Path
    """Its own CA."""

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}

    @property
    def files(self):
        return s3fs.S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=self.endpoint, use_listings_cache=False
        )


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """All tests share it, because a new server makes its first writers wait for 15 seconds."""
    if not _weed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not installed; `make test` installs it")
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The address of an empty folder, with the environment set for this process and its children."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    no_files = dict.fromkeys(("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"), os.devnull)
    for name, value in (s3_server.environment | no_files).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield f"s3://tests/{uuid.uuid4().hex[:8]}"
    s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def running_s3(folder):
    ports = _free_ports([*_PORTS, "s3.port.https"])
    identity = {"name": "tests", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests -keyout key.pem -out ca.pem"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names], cwd=folder, check=True, capture_output=True)
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.cert.file": "ca.pem",
        "s3.key.file": "key.pem",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [_weed(), "-logtostderr", "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        endpoints = f"http://127.0.0.1:{ports['s3.port']}", f"https://127.0.0.1:{ports['s3.port.https']}"
        server = S3Server(*endpoints, folder / "ca.pem")
        _wait_until_writable(server, ports["s3.port"], process, folder / "weed.log")
        yield server
    finally:
        process.kill()
        process.wait()


def _weed():
    tools = Path(os.environ.get("FINETUNE_CACHE", Path.home() / ".cache/finetune-operator"), "tools/bin")
    return shutil.which("weed") or shutil.which("weed", path=tools)


def _free_ports(names):
    with ExitStack() as held:
        return {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


def _wait_until_writable(server, port, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            if not server.files.exists("tests"):
                server.files.mkdir("tests")
            server.files.pipe_file("tests/ready", b"ready" * 1000)
            return
        except OSError:
            assert process.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
