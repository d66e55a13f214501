"""An API server in memory, for the commands. It runs a comparison pod in this process, and has no operator."""

import copy
import json
import os
import sys
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

from finetune_api.assignment import ASSIGNMENT_VARIABLE, CLAIMS_FOLDER, Assignment
from finetune_api.errors import ClusterError
from finetune_api.labels import POD_SETTINGS_ANNOTATION
from finetune_client import Job
from finetune_client.cluster import ClusterClient
from finetune_trainer.launch import output_choice

_FIXED_SECTIONS = ("model", "dataset", "lora", "training", "output")


class FakeCluster(ClusterClient):
    """Every claim is `folder`."""

    namespace = "tests"
    user = "ann"

    def __init__(self, folder):
        self.folder = folder
        self.jobs = {}
        self.pods = {}
        self.pods_made = 0
        self.last_pod = None
        self.may_make_pods = True

    def set_status(self, name, phase, progress=None, **fields):
        """`progress` is what a trainer has reported."""
        ended = {"completionTime": datetime.now(UTC).isoformat()} if phase in ("Succeeded", "Failed") else {}
        self.jobs[name]["status"] = {"phase": phase} | (progress.to_wire() if progress else {}) | ended | fields
        self.jobs[name]["status"].pop("resumedFromStep", None)

    def output_of(self, name):
        return Job(self.jobs[name]).spec.output.uri

    def list_jobs(self, selector=None):
        return list(self.jobs.values())

    def get_job(self, name):
        if name not in self.jobs:
            raise ClusterError(f'finetunejobs.finetune.dev "{name}" not found', 404)
        return copy.deepcopy(self.jobs[name])

    def create_job(self, job, *, dry_run, **_):
        return job

    def apply_job(self, job, dry_run=None, **_):
        name = job["metadata"]["name"]
        before = self.jobs.get(name, {"metadata": {"uid": uuid.uuid4().hex}, "spec": job["spec"]})
        if any(before["spec"].get(section) != job["spec"].get(section) for section in _FIXED_SECTIONS):
            raise ClusterError("that section cannot be changed", 422)
        body = before | job | {"metadata": before["metadata"] | job["metadata"]}
        if not dry_run:
            self.jobs[name] = body
        return copy.deepcopy(body)

    def delete_job(self, name, uid):
        del self.jobs[name]

    def request(self, method, path, body=None, **query):
        if path.endswith("/selfsubjectreviews"):
            return {"status": {"userInfo": {"username": self.user}}}
        return {"metadata": {"annotations": {POD_SETTINGS_ANNOTATION: "{}"}}}

    def call(self, method, *arguments, **options):
        return method(*arguments)

    @property
    def core(self):
        claim = {"spec": {"accessModes": ["ReadWriteMany"]}, "status": {"phase": "Bound"}}
        return SimpleNamespace(
            list_namespaced_pod=lambda _: {"items": list(self.pods.values()), "metadata": {}},
            list_namespaced_resource_quota=lambda _: {"items": [], "metadata": {}},
            list_namespaced_limit_range=lambda _: {"items": [], "metadata": {}},
            read_namespaced_pod=lambda name, _: self.pods[name],
            create_namespaced_pod=lambda _, pod: self._run(pod),
            delete_namespaced_pod=self._delete_pod,
            read_namespaced_persistent_volume_claim=lambda name, namespace: (
                claim | {"metadata": {"name": name, "namespace": namespace, "uid": name, "resourceVersion": "1"}}
            ),
        )

    def _delete_pod(self, name, _):
        if not self.may_make_pods:
            raise ClusterError("pods is forbidden", 403)
        del self.pods[name]

    def _run(self, pod):
        if not self.may_make_pods:
            raise ClusterError("pods is forbidden", 403)
        (container,) = pod["spec"]["containers"]
        python, flag, module, *arguments = container["command"]
        assert (python, flag, module) == ("python", "-m", output_choice.__name__)
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        assignment = Assignment.from_variable(variables[ASSIGNMENT_VARIABLE])
        mounted = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert {str(CLAIMS_FOLDER / claim) for claim in assignment.claims} <= mounted
        message = self.folder / ".termination-message"
        here = {"claims": dict.fromkeys(assignment.claims, str(self.folder)), "outcome_path": str(message)}
        with (
            mock.patch.dict(os.environ, {ASSIGNMENT_VARIABLE: assignment.model_copy(update=here).to_variable()}),
            mock.patch.object(sys, "argv", [module, *arguments]),
            mock.patch.object(output_choice, "configure_logs"),
        ):
            output_choice.main()
        state = {"terminated": {"reason": "Completed", "message": message.read_text()}}
        status = {"phase": "Succeeded", "containerStatuses": [{"state": state}]}
        self.pods[pod["metadata"]["name"]] = json.loads(json.dumps(pod)) | {"status": status}
        self.pods_made += 1
        self.last_pod = pod
