"""One job, fed through the operator's cache and decisions with a hand-moved clock and no API server."""

import copy
import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from finetune_api.labels import CONTAINER, POD_INDEX
from finetune_api.outcome import Failure, Outcome
from finetune_operator.cluster.api import CLAIMS, EVENTS, FINETUNE_JOBS, JOBS, NODES, PODS, VOLUMES
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.discovery import OPTIONAL
from finetune_operator.cluster.object_store import key_of
from finetune_operator.decisions.cleanup import plan_cleanup
from finetune_operator.decisions.conditions import with_conditions
from finetune_operator.decisions.decide import decide
from finetune_operator.decisions.events import events
from finetune_operator.decisions.launch import with_new_attempt
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import Child
from finetune_operator.inputs.settings import Settings
from finetune_operator.placement import Fleet
from support.placement import SMALL, gpu_nodes, with_data

FACTS = with_data(SMALL, 512)
TWO_NODES = {"gpus": 16, "nodes": 2}
_KINDS = {kind.name: kind for kind in (*reversed(OPTIONAL), CLAIMS, EVENTS, FINETUNE_JOBS, JOBS, NODES, PODS, VOLUMES)}


def failure(reason, **details):
    return Outcome(result="failed", failure=Failure(reason=reason, **{"message": f"{reason} happened."} | details))


def pod_of(child):
    """The prepare pod itself, or the template of a Job's pods."""
    return child["spec"].get("template", child)


def container_of(child):
    return pod_of(child)["spec"]["containers"][0]


def variables_of(child):
    return {variable["name"]: variable.get("value") for variable in container_of(child)["env"]}


class World:
    """`settle()` does what the reconciler does. The other methods play the cluster."""

    def __init__(self, *, name="job", nodes=None, settings=None, labels=None, claim=True, **spec):
        self.now = datetime.now(UTC).replace(microsecond=0)
        self.settings = Settings.model_validate(settings or {})
        self.objects, self.events, self.created, self.killed_early, self.woken = {}, [], [], set(), []
        self.progress = self.wake_at = None
        self.rules = NamespaceRules()
        self._versions = itertools.count(1)
        self.restart_operator()
        for node in gpu_nodes("H100", 2) if nodes is None else nodes:
            self.put(node)
        if claim:
            self.add_claim("work")
        uris = {
            "model": {"uri": "hf://a/b"},
            "dataset": {"uri": "pvc://work/rows"},
            "output": {"uri": "pvc://work/out"},
        }
        metadata = {"namespace": "ml", "name": name, "generation": 1, "labels": labels or {}}
        self.job = self.put({"kind": "FineTuneJob", "metadata": metadata, "spec": uris | spec})

    def restart_operator(self):
        served = [kind for kind in _KINDS.values() if kind in OPTIONAL]
        fleet = Fleet(self.settings.placement)
        self.cache = ClusterCache(fleet, self.settings, lambda uid, _: self.woken.append(uid), served)
        for body in self.objects.values():
            self.cache.stores[_KINDS[body["kind"]]].put(body)

    def put(self, body):
        version = next(self._versions)
        body["metadata"].setdefault("uid", f"uid-{version}")
        body["metadata"].setdefault("creationTimestamp", self.now.isoformat())
        body["metadata"]["resourceVersion"] = str(version)
        self.objects[body["kind"], body["metadata"]["name"]] = body
        self.cache.stores[_KINDS[body["kind"]]].put(body)
        return body

    def remove(self, body):
        del self.objects[body["kind"], body["metadata"]["name"]]
        self.cache.stores[_KINDS[body["kind"]]].drop(key_of(body), body["metadata"]["uid"])

    def all(self, kind):
        return [body for body in self.objects.values() if body["kind"] == kind]

    @property
    def status(self):
        return self.cache.jobs[self.job["metadata"]["uid"]].status

    @property
    def state(self):
        return self.status.phase, self.status.reason

    @property
    def child(self):
        return self.objects["Job" if self.status.attempt.stage == "train" else "Pod", self.status.attempt.name]

    @property
    def publish_pod(self):
        return self.objects["Pod", self.status.publishing.name]

    def observe(self):
        observed = self.cache.observe(self.cache.jobs[self.job["metadata"]["uid"]], self.now)
        return replace(observed, latest_report=self.progress, rules=self.rules)

    def settle(self):
        for _ in range(10):
            observed = self.observe()
            self.cleanup = plan_cleanup(observed)
            self.killed_early |= {pod.name for pod in self.cleanup.pods_to_kill_early}
            for child in self.cleanup.children:
                self.remove(self.objects["Job" if child.stage == "train" else "Pod", child.name])
            decision = decide(observed)
            status = decision.status
            if decision.create:
                self.created += decision.create
                status = with_new_attempt(status, Child.read(self.put(decision.create[-1])))
            status = with_conditions(status, observed.job, self.now)
            moments = [*decision.wake_at, *self.cleanup.wake_at]
            self.wake_at = min((moment for moment in moments if moment and moment > self.now), default=None)
            if status == observed.job.status:
                return self
            self.events += events(observed.job.status, status)
            self.job["status"] = status.to_wire()
            self.put(self.job)
        raise AssertionError(f"the status never comes to rest: {status}")

    def wait(self, seconds):
        """Decides again only at the moments that the operator asked for."""
        end = self.now + timedelta(seconds=seconds)
        self.settle()
        while self.wake_at and self.wake_at <= end:
            self.now = self.wake_at
            self.settle()
        self.now = end
        return self

    def edit(self, **spec):
        self.job["spec"] |= spec
        self.job["metadata"]["generation"] += 1
        self.put(self.job)
        return self.settle()

    def add_claim(self, name, mode="ReadWriteMany", volume="volume"):
        spec = {"accessModes": [mode], "volumeName": volume}
        self.put({"kind": "PersistentVolumeClaim", "metadata": {"namespace": "ml", "name": name}, "spec": spec})

    def prepared(self, facts=FACTS):
        self.exit(self.settle().child, Outcome(result="prepared", facts=facts), code=0)
        return self.settle()

    def add_pods(self):
        """As the Job controller would. They have no node yet."""
        job, template = self.child, self.child["spec"]["template"]
        self.pods = []
        for index in range(job["spec"]["completions"]):
            metadata = {
                "namespace": "ml",
                "name": f"{job['metadata']['name']}-{index}-{next(self._versions)}",
                "labels": template["metadata"]["labels"],
                "annotations": template["metadata"]["annotations"] | {POD_INDEX: str(index)},
                "ownerReferences": [{"uid": job["metadata"]["uid"], "controller": True}],
            }
            self.pods.append(self.put({"kind": "Pod", "metadata": metadata, "spec": copy.deepcopy(template["spec"])}))
        return self.pods

    def admit(self):
        """As Kueue and the Job controller would."""
        self.child["spec"]["suspend"] = False
        self.child.setdefault("status", {})["startTime"] = self.now.isoformat()
        self.put(self.child)
        return self.settle()

    def evict(self):
        """As Kueue would. The Job controller then deletes the pods."""
        self.child["spec"]["suspend"] = True
        self.child["status"].pop("startTime")
        self.put(self.child)
        return self.settle()

    def running(self):
        if self.status.facts is None:
            self.prepared()
        for pod, node in zip(self.add_pods(), self.all("Node"), strict=False):
            pod["spec"]["nodeName"] = node["metadata"]["name"]
            self.container(pod, running={})
        return self.settle()

    def container(self, pod, **state):
        pod.setdefault("status", {})["containerStatuses"] = [{"name": CONTAINER, "state": state}]
        self.put(pod)

    def condition(self, body, kind, value, reason="", message=""):
        condition = {"type": kind, "status": value, "reason": reason, "message": message}
        condition["lastTransitionTime"] = self.now.isoformat()
        body.setdefault("status", {})["conditions"] = [condition]
        self.put(body)

    def warn(self, body, reason, message):
        subject = {"involvedObject": {"uid": body["metadata"]["uid"]}, "lastTimestamp": self.now.isoformat()}
        metadata = {"namespace": "ml", "name": reason, "uid": reason}
        self.put({"kind": "Event", "metadata": metadata, "reason": reason, "message": message} | subject)

    def exit(self, pod, outcome=None, *, code=1, reason="Error"):
        message = outcome.to_message().decode() if isinstance(outcome, Outcome) else outcome or ""
        ended = {"exitCode": code, "reason": reason, "message": message, "finishedAt": self.now.isoformat()}
        self.container(pod, terminated=ended)

    def delete(self, pod):
        deadline = self.now + timedelta(seconds=120)
        pod["metadata"] |= {"deletionTimestamp": deadline.isoformat(), "deletionGracePeriodSeconds": 120}
        self.put(pod)

    def stop(self, *pods, outcome=None):
        """The pods obey a deletion."""
        for pod in pods:
            self.delete(pod)
            self.exit(pod, outcome or Outcome(result="interrupted"), code=143)
            self.remove(pod)
        return self.settle()

    def lose_node(self, name):
        self.condition(self.objects["Node", name], "Ready", "Unknown")
        self.observe().nodes_down_since[name] = self.now  # the cache took the real clock's time
