"""The names, labels and owner of a job's children."""

import hashlib
import re

from finetune_api import API_VERSION, KIND, labels
from finetune_api.status import Stage
from finetune_operator.inputs.records import Body, JobRecord

_STEM_LENGTH = 40  # This leaves room for the hash, the attempt and the pod's index in a 63-character host name.


def base_name(job: JobRecord) -> str:
    """Returns the DNS label that the names of the job's children start with.

    The hash of the UID tells apart jobs whose names start alike, or that reuse a name.
    """
    stem = job.name.replace(".", "-")
    if not stem[0].isalpha():
        stem = f"ftj-{stem}"
    stem = stem[:_STEM_LENGTH].rstrip("-")
    return f"{stem}-{hashlib.sha256(job.uid.encode()).hexdigest()[:6]}"


def attempt_name(job: JobRecord, stage: Stage, number: int) -> str:
    return f"{base_name(job)}-{number}" if stage == "train" else f"{base_name(job)}-{stage}-{number}"


def job_labels(job: JobRecord) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "finetune-operator",
        labels.JOB_NAME: re.sub(r"[-.]+$", "", job.name[:63]),
        labels.JOB_UID: job.uid,
    }


def attempt_labels(job: JobRecord, stage: Stage, number: int) -> dict[str, str]:
    return job_labels(job) | {labels.STAGE: stage, labels.ATTEMPT: str(number)}


def owned(job: JobRecord, name: str) -> Body:
    """Returns the metadata of an object that is garbage-collected with the job."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
    return {
        "name": name,
        "namespace": job.namespace,
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
