"""The edit of a job that asks the operator to publish its result."""

import uuid
from collections.abc import Sequence

from finetune_api import API_VERSION, KIND
from finetune_api.errors import JobError
from finetune_api.labels import OVERWRITE_ANNOTATION, PUBLISH_ANNOTATION
from finetune_api.manifest import to_manifest
from finetune_api.publishing import overwritable_addresses
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.cluster import Object
from finetune_client.job import Job
from finetune_client.job_results import state_of


def publish_patch(job: Job, targets: Sequence[str], *, overwrite: bool, if_worse: bool) -> Object:
    """Returns a merge patch that applies only to this version of the job, because it replaces the list of addresses."""
    if job.phase == Phase.FAILED:
        raise JobError(Reason.INVALID_SPEC, f"{state_of(job)}, so it has no result to publish")
    addresses = list(dict.fromkeys((*(job.spec.output.publish or ()), *targets)))
    if not addresses:
        message = f"{job.name} has no address to publish to; name one, such as oci://registry/repository:tag"
        raise JobError(Reason.INVALID_SPEC, message, "spec.output.publish")
    output: Object = {"publish": addresses} | ({"publishIfWorse": True} if if_worse else {})
    # This names what is wrong with an address, which the API server does not.
    spec = job.spec.to_wire() | {"output": job.spec.output.to_wire() | output}
    to_manifest({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": job.name}, "spec": spec})
    metadata, annotations = job.body["metadata"], {PUBLISH_ANNOTATION: uuid.uuid4().hex}
    if overwrite:
        # spec.output.overwritePublished would also cover the job's other addresses, and any that are added later.
        allowed = {*overwritable_addresses(metadata), *(targets or addresses)}
        annotations[OVERWRITE_ANNOTATION] = " ".join(address for address in addresses if address in allowed)
    return {
        "metadata": {"resourceVersion": metadata["resourceVersion"], "annotations": annotations},
        "spec": {"output": output},
    }
