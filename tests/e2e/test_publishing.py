"""A job publishes to a registry behind a login and TLS, skopeo reads it back, and a second job trains from it."""

import hashlib
import json
import socket

import pytest

from support.commands import finetune
from support.registry import PASSWORD, USER, make_certificate, running_registry
from support.workspace import ONE_THREAD, condition

pytestmark = pytest.mark.e2e

CERTIFICATE = {"name": "SSL_CERT_FILE", "value": "/mnt/finetune/claims/work/ca.pem"}
LOGGED_IN = {"registrySecret": "login", "pod": {"env": [ONE_THREAD, CERTIFICATE]}}


def address_that_nodes_reach(cluster):
    """Returns this machine's address on the nodes' network. Connecting a UDP socket sends nothing."""
    addresses = cluster.list("nodes", "-l", "kubernetes.io/os=linux")[0]["status"]["addresses"]
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((next(entry["address"] for entry in addresses if entry["type"] == "InternalIP"), 1))
        return probe.getsockname()[0]


@pytest.fixture
def registry(cluster, workspace, tmp_path):
    address = address_that_nodes_reach(cluster)
    certificate, key = make_certificate(tmp_path, address)
    workspace.add_file("ca.pem", certificate.read_text())
    with running_registry(tmp_path / "registry", address, (certificate, key)) as server:
        login = f"--docker-server={server.host}", f"--docker-username={USER}", f"--docker-password={PASSWORD}"
        workspace.kubectl("create", "secret", "docker-registry", "login", *login)
        yield server


def test_a_result_is_published_read_back_and_trained_from(cluster, workspace, registry):
    connection = "--kubeconfig", cluster.kubeconfig, "-n", workspace.namespace
    repository = registry.new_repository()
    image = f"{repository}:v1"
    workspace.submit("anonymous", output={"uri": "pvc://work/anonymous", "publish": [image]}, pod=LOGGED_IN["pod"])
    workspace.submit("first", output={"uri": "pvc://work/first", "publish": [image]}, **LOGGED_IN)
    refused = workspace.wait_phase("anonymous", "Failed")
    assert (refused["reason"], refused["attempt"]["stage"]) == ("AccessDenied", "prepare")

    first = workspace.wait_phase("first", "Succeeded")
    digest = f"sha256:{hashlib.sha256(registry.skopeo('inspect', '--raw', image)).hexdigest()}"
    assert (first["published"], condition(first, "Published")["status"]) == ([{"uri": image, "digest": digest}], "True")
    exported = {f"models/{path.name}": path.read_bytes() for path in (workspace.path / "first/model").iterdir()}
    files = registry.files(image)
    assert "models/model.safetensors" in files
    assert files.items() <= exported.items()

    # The second run has the rows, seed and batch of the first, so only the published weights can lower its first loss.
    workspace.submit("second", model={"uri": image}, **LOGGED_IN)
    second = workspace.wait_phase("second", "Succeeded")
    assert workspace.metrics("second")[0]["loss"] < workspace.metrics("first")[-1]["loss"]
    assert digest in (workspace.path / "second/run.json").read_text()

    taken = finetune("publish", "second", image, *connection)
    assert (taken.code, "PublishConflict" in taken.err, registry.files(image)) == (2, True, files)
    assert workspace.status("second")["phase"] == "Succeeded"
    replaced = finetune("publish", "second", "--overwrite", *connection)
    again = workspace.status("second")
    assert (replaced.code, again["published"][0]["digest"] in replaced.out) == (0, True)
    assert (again["attempt"], again["completionTime"]) == (second["attempt"], second["completionTime"])
    weights = (workspace.path / "second/model/model.safetensors").read_bytes()
    assert registry.files(image)["models/model.safetensors"] == weights

    assert PASSWORD not in workspace.diagnosis() + json.dumps(workspace.list("pods"))
