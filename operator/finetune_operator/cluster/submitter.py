"""Decides whether the name in a job's submitter annotation can be believed.

Anyone may write an annotation, so the name counts only if the chart's admission policy was in force when the job was
created. The operator then copies it to the status, which users cannot write, and everything else reads it from there.
"""

import logging
from dataclasses import replace
from datetime import datetime, timedelta

from finetune_operator.cluster.api import ADMISSION_BINDINGS, ADMISSION_POLICIES, Api, ApiError
from finetune_operator.decisions.updates import changed
from finetune_operator.inputs.records import JobRecord

_POLICY_DELAY = timedelta(seconds=2)
"""The API server loads new policies once a second, and creation times are rounded down to whole seconds."""

logger = logging.getLogger(__name__)


async def with_checked_submitter(api: Api, job: JobRecord, policy_name: str | None) -> JobRecord:
    """Returns the job with status.submitter set, if this is its first status and the policy has checked the name."""
    claim = job.submitter_claim
    if claim is None or policy_name is None or job.status.observed_generation:
        return job
    since = await _enforced_since(api, policy_name)
    if since is None or claim.made_at < since:
        message = "The submitter is not recorded, because the admission policy %s was not in force for this job"
        logger.warning(message, policy_name, extra=job.log_fields)
        return job
    return replace(job, status=changed(job.status, submitter=claim.name))


async def _enforced_since(api: Api, name: str) -> datetime | None:
    try:
        policy = await api.call("GET", ADMISSION_POLICIES.path(name=name))
        binding = await api.call("GET", ADMISSION_BINDINGS.path(name=name))
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        return None
    if "Deny" not in binding["spec"]["validationActions"]:
        return None
    created = (datetime.fromisoformat(body["metadata"]["creationTimestamp"]) for body in (policy, binding))
    return max(created) + _POLICY_DELAY
