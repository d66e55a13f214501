"""The cluster under test, which is never reached through the user's own kubeconfig."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import kubernetes
import pytest

REPO = Path(__file__).parents[2]
CHART = REPO / "charts" / "finetune-operator"
RELEASE = "finetune-operator"
OPERATOR_NAMESPACE = "finetune-system"
# The tests would spend minutes waiting for the next poll of a job's progress. No timeout is shortened.
QUICK_TIMING = ("timing.progress=1", "timing.backoff=2")


def unavailable(why):
    """Skips a test for which this machine lacks something, or fails it where FINETUNE_E2E_REQUIRED is set, as in CI."""
    stop = pytest.fail if os.environ.get("FINETUNE_E2E_REQUIRED") else pytest.skip
    stop(why)


def setting(name):
    """Reads FINETUNE_E2E_<name>."""
    variable = f"FINETUNE_E2E_{name}"
    if variable not in os.environ:
        unavailable(f"{variable} is not set: run this under `hack/cluster.sh run`")
    return os.environ[variable]


def wait_for(probe, what, timeout=300):
    """Returns the first true value that `probe` gives."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.5)
    return value


class Cluster:
    """Commands raise AssertionError with the program's own message, unless `check=False`."""

    def __init__(self):
        self.kubeconfig = setting("KUBECONFIG")

    def run(self, *command, stdin=None, check=True):
        environment = os.environ | {"KUBECONFIG": self.kubeconfig}
        words = [str(word) for word in command]
        result = subprocess.run(words, input=stdin, env=environment, capture_output=True, text=True, timeout=900)
        assert not check or result.returncode == 0, f"{' '.join(words)}\n{result.stdout}{result.stderr}"
        return result

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def get(self, *arguments):
        """One object, or None if it is absent."""
        text = self.kubectl("get", *arguments, "--ignore-not-found", "-o", "json").stdout
        return json.loads(text) if text else None

    def job(self, namespace, name):
        """One FineTuneJob. The tests poll this all the time, and starting kubectl costs twenty times the request."""
        return self._custom_objects.get_namespaced_custom_object(
            "finetune.dev", "v1alpha1", namespace, "finetunejobs", name, _request_timeout=120
        )

    @cached_property
    def _custom_objects(self):
        return kubernetes.client.CustomObjectsApi(kubernetes.config.new_client_from_config(self.kubeconfig))

    def list(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)["items"]

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def patch(self, *arguments, changes):
        self.kubectl("patch", *arguments, "--type", "merge", "-p", json.dumps(changes))

    def nodes(self):
        """The names of the nodes that take ordinary pods."""
        workers = self.list("nodes", "-l", "!node-role.kubernetes.io/control-plane")
        return sorted(node["metadata"]["name"] for node in workers)

    def has_kueue(self):
        return self.get("crd", "workloads.kueue.x-k8s.io") is not None

    @contextmanager
    def objects(self, *objects):
        """Objects outside a test's namespace, which would outlive it."""
        self.apply(*objects)
        try:
            yield
        finally:
            self.kubectl(
                "delete",
                "--wait=false",
                "-f",
                "-",
                stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}),
            )

    def install(self, *settings, chart=CHART):
        """Installs or upgrades the operator. Each setting is a `--set` argument; those of earlier calls are dropped."""
        trainer = setting("TRAINER_IMAGE")
        values = [f"images.operator={setting('OPERATOR_IMAGE')}", f"images.cpu={trainer}"]
        self.restricted_namespace(OPERATOR_NAMESPACE)
        flags = [f"--set={value}" for value in (*values, *QUICK_TIMING, *settings)]
        flags += ["--reset-values", "--force-conflicts"]  # a test may have scaled the operator
        self.run("helm", "upgrade", "--install", RELEASE, chart, "-n", OPERATOR_NAMESPACE, *flags)
        rollout = self.kubectl("rollout", "status", "deploy", "-n", OPERATOR_NAMESPACE, "--timeout=240s", check=False)
        assert rollout.returncode == 0, f"the operator did not start:\n{rollout.stderr}{self.operator_log()}"
        wait_for(lambda: not self._leaving_operators(), "the operator with the old values to stop")
        self.kubectl("wait", "--for=condition=Established", "crd/finetunejobs.finetune.dev")

    def _leaving_operators(self):
        return [pod for pod in self.list("pods", "-n", OPERATOR_NAMESPACE) if "deletionTimestamp" in pod["metadata"]]

    def operator_log(self):
        selector = "app.kubernetes.io/name=finetune-operator"
        return self.kubectl("logs", "-n", OPERATOR_NAMESPACE, "-l", selector, "--tail=60", check=False).stdout

    @contextmanager
    def configured(self, *settings):
        """Runs the operator with other chart values for a while."""
        try:
            self.install(*settings)
            yield
        finally:
            self.install()

    def restricted_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})

    @contextmanager
    def gpus(self, node, labels, capacity):
        """Makes a node look like a GPU node, as a labeller and a device plugin would."""
        try:
            self.patch("node", node, changes={"metadata": {"labels": labels}})
            self._advertise(node, {name: str(count) for name, count in capacity.items()})
            yield
        finally:
            self._advertise(node, dict.fromkeys(capacity))
            self.patch("node", node, changes={"metadata": {"labels": dict.fromkeys(labels)}})

    def _advertise(self, node, resources):
        status = {"capacity": resources, "allocatable": resources}
        self.patch("node", node, "--subresource=status", changes={"status": status})

    @contextmanager
    def node_killed(self, node):
        """The node and its pods die at once. Afterwards it boots again."""
        with self._fault("kill-node", "start-node", node):
            yield

    @contextmanager
    def node_frozen(self, node):
        """The node falls silent. Afterwards its pods go on from where they were."""
        with self._fault("freeze-node", "thaw-node", node):
            yield

    @contextmanager
    def api_down(self):
        with self._fault("kill-api", "start-api"):
            yield

    @contextmanager
    def _fault(self, cause, cure, *arguments):
        self.run(setting("CONTROL"), cause, *arguments)
        try:
            yield
        finally:
            self.run(setting("CONTROL"), cure, *arguments)
            self.kubectl("wait", "--for=condition=Ready", "nodes", "--all", "--timeout=300s")

    @contextmanager
    def pod_frozen(self, pod):
        """The pod's processes stop while its node stays healthy."""
        self.signal_pod(pod, signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_pod(pod, signal.SIGCONT)

    def signal_pod(self, pod, number):
        """Signals every process of a pod object's containers."""
        for status in pod["status"]["containerStatuses"]:
            container = status["containerID"].partition("://")[2]
            self.run(setting("CONTROL"), "signal", pod["spec"]["nodeName"], container, number.name)
