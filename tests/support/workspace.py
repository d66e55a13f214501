"""One test's namespace, with a shared claim whose files the test can read and write."""

import json
import random
import shutil
import uuid
from pathlib import Path

from support.cluster import setting, wait_for

CLAIM = "work"
FINAL_PHASES = ("Succeeded", "Failed")
# The nodes may share one machine's cores, where idle threads would spin against each other.
ONE_THREAD = {"name": "OMP_NUM_THREADS", "value": "1"}
_PACE = """
import os, pathlib, time
if "LOCAL_RANK" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_post_hook
    slow = pathlib.Path(__file__).with_name("slow")
    register_optimizer_step_post_hook(lambda *_: time.sleep({seconds} * slow.exists()))
"""


def token_rows(count, lengths=(8, 48)):
    """Pre-tokenized rows that count upwards, which a tiny model learns within a few steps."""
    generator = random.Random(0)
    starts = [generator.randrange(10, 20) for _ in range(count)]
    return [{"input_ids": list(range(start, start + generator.randint(*lengths)))} for start in starts]


def new_namespace():
    return f"e2e-{uuid.uuid4().hex[:8]}"


class Workspace:
    """`pvc://work/x` is `self.path / "x"`. The namespace enforces the restricted Pod Security level."""

    def __init__(self, cluster, namespace=None):
        self.cluster = cluster
        self.namespace = namespace or new_namespace()
        self.path = Path(setting("VOLUMES")) / self.namespace
        self.path.mkdir()
        self.path.chmod(0o777)
        cluster.restricted_namespace(self.namespace)
        self.add_claim(CLAIM)

    def add_claim(self, claim):
        """Makes a claim on `self.path`."""
        volume = f"{self.namespace}-{claim}"
        size = {"storage": "1Gi"}
        shared = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        self.cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume, "labels": {"workspace": self.namespace}},
                "spec": shared | {"capacity": size, "hostPath": {"path": str(self.path)}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": claim, "namespace": self.namespace},
                "spec": shared | {"resources": {"requests": size}, "volumeName": volume},
            },
        )

    def add_folder(self, name, source):
        folder = shutil.copytree(source, self.path / name)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755)  # pods run as another user

    def add_rows(self, name, rows):
        self.add_file(name, "".join(json.dumps(row) + "\n" for row in rows))

    def add_file(self, name, text):
        (self.path / name).write_text(text)
        (self.path / name).chmod(0o644)  # pods run as another user

    def slow_down(self, seconds=1):
        """Returns a `pod` section under which each step takes that long, until `speed_up` is called."""
        self.add_file("sitecustomize.py", _PACE.format(seconds=seconds))
        self.add_file("slow", "")
        return {"env": [{"name": "PYTHONPATH", "value": f"/mnt/finetune/claims/{CLAIM}"}]}

    def speed_up(self):
        (self.path / "slow").unlink()

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def list(self, *arguments):
        return self.cluster.list("-n", self.namespace, *arguments)

    def kubeconfig(self, role, folder):
        """Writes a kubeconfig for a service account with the name and the rights of a cluster role, such as view."""
        self.kubectl("create", "serviceaccount", role)
        self.kubectl(
            "create", "rolebinding", role, f"--clusterrole={role}", f"--serviceaccount={self.namespace}:{role}"
        )
        config = json.loads(self.kubectl("config", "view", "--flatten", "--minify", "-o", "json").stdout)
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", role).stdout.strip()}
        config["contexts"][0]["context"]["namespace"] = self.namespace
        (folder / f"{role}.kubeconfig").write_text(json.dumps(config))
        return folder / f"{role}.kubeconfig"

    def trainer_pods(self):
        return self.list("pods", "-l", "batch.kubernetes.io/job-name")  # the prepare pod belongs to no Job

    def submit(self, name, labels=None, **sections):
        """Applies a short CPU job on the tiny model that writes to `self.path / name`. Sections replace its own."""
        spec = {
            "model": {"uri": f"pvc://{CLAIM}/model"},
            "dataset": {"uri": f"pvc://{CLAIM}/rows.jsonl"},
            "output": {"uri": f"pvc://{CLAIM}/{name}"},
            "training": {"maxSteps": 4, "batchSize": 8, "learningRate": 1e-2},
            "resources": {"gpus": 0},
            "pod": {"env": [ONE_THREAD]},
        }
        metadata = {"name": name, "namespace": self.namespace, "labels": labels or {}}
        job = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": metadata}
        self.cluster.apply(job | {"spec": spec | sections})

    def edit(self, name, **spec):
        self.cluster.patch("-n", self.namespace, "ftj", name, changes={"spec": spec})

    def status(self, name):
        return self.cluster.job(self.namespace, name).get("status", {})

    def wait(self, name, holds, what, timeout=600):
        """Returns the first status for which `holds` is true, and gives up at once if the job ends otherwise."""

        def probe():
            status = self.status(name)
            if status and holds(status):
                return status
            assert status.get("phase") not in FINAL_PHASES, f"{name} ended before {what}: {status}"
            return None

        return wait_for(probe, f"{name}: {what}", timeout)

    def wait_reason(self, name, reason, words=""):
        def holds(status):
            return status.get("reason") == reason and words in status["message"]

        return self.wait(name, holds, f"{reason} {words}", timeout=300)

    def wait_step(self, name, after=0):
        def holds(status):
            return status["phase"] == "Running" and status.get("progress", {}).get("step", 0) > after

        return self.wait(name, holds, f"a step after {after}", timeout=400)

    def wait_phase(self, name, phase):
        return self.wait(name, lambda status: status.get("phase") == phase, f"phase {phase}")

    def metrics(self, name):
        return [json.loads(line) for line in (self.path / name / "metrics.jsonl").read_text().splitlines()]

    def diagnosis(self):
        """What someone would look at first after a failure."""
        commands = [("get", "ftj", "-o", "yaml"), ("get", "jobs,pods", "-o", "wide"), ("events",)]
        commands += [("logs", pod, "--tail=60") for pod in self.kubectl("get", "pods", "-o", "name").stdout.split()]
        outputs = [self.kubectl(*command, check=False) for command in commands]
        sections = [f"$ {' '.join(output.args)}\n{output.stdout}{output.stderr}" for output in outputs]
        return "\n".join([*sections, "The operator's log:", self.cluster.operator_log()])

    def remove(self):
        """Leaves the files: they go with the cluster."""
        self.kubectl("delete", "ftj", "--all", "--wait=false")
        self.cluster.kubectl("delete", "namespace", self.namespace, "--wait=false")
        self.cluster.kubectl("delete", "pv", "-l", f"workspace={self.namespace}", "--wait=false")


def condition(status, kind):
    """The named condition of a status, or an empty dict."""
    return next((entry for entry in status.get("conditions", []) if entry["type"] == kind), {})
