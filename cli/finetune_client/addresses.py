"""Turns the names of jobs into the addresses of their files."""

import logging
import re
from pathlib import Path

from finetune_api.chains import refuse_parent_without_model
from finetune_api.errors import ClusterError, JobError
from finetune_api.named_models import MODEL_FIELD, awaited_jobs, with_model_address
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.uris import OBJECT_NAME, parse_uri
from finetune_client.cluster import ClusterClient
from finetune_client.files.access import FileAccess
from finetune_client.job import Job

logger = logging.getLogger(__name__)

_JOB = re.compile(rf"((ftj|finetunejobs?|finetunejob\.finetune\.dev)/)?(?P<name>{OBJECT_NAME})")


def output_address(argument: str, access: FileAccess) -> str:
    """Returns the address that an argument names. A bare name is a job, unless a local file or folder has that name."""
    address = access.resolve(job_address(argument, access))
    try:
        parse_uri(address)
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, str(error)) from error
    return address


def job_address(argument: str, access: FileAccess) -> str:
    """Turns a job's name into job://name, and a path into an absolute one. Any other address is returned unchanged."""
    if "://" in argument:
        return argument
    job = _JOB.fullmatch(argument)
    if Path(argument).exists() or not job:
        return str(Path(argument).expanduser().absolute())
    try:
        access.connect().get_job(job["name"])
    except ClusterError as error:
        problem = f"{argument} holds no run.json, since there is no such folder here, and it names no job"
        raise ClusterError(f"{problem}: {error}", error.status) from error
    return f"job://{job['name']}"


def selected_jobs(cluster: ClusterClient, selector: str) -> list[Job]:
    jobs = [Job(body) for body in cluster.list_jobs(selector)]
    if not jobs:
        raise ClusterError(f"no job in {cluster.namespace} has the label {selector}", 404)
    return jobs


def with_jobs_resolved(spec: FineTuneJobSpec, access: FileAccess) -> tuple[FineTuneJobSpec, list[str]]:
    """Returns the spec with each job:// model replaced by an address that can be read now.

    Until a job has succeeded, the model that it starts from stands in for its result. The second value lists the fields
    that hold such a stand-in.
    """
    stand_ins = []
    for field in awaited_jobs(spec):
        seen: set[str] = set()
        while (name := awaited_jobs(spec).get(field)) and name not in seen:
            parent = Job(access.connect().get_job(name))
            refuse_parent_without_model(name, parent.spec, MODEL_FIELD if seen else field)
            seen.add(name)
            if parent.phase == "Succeeded":
                spec = with_model_address(spec, field, access.resolve(f"job://{name}"))
            else:
                logger.info(
                    "%s is %s, so the model that it starts from is used in place of its result", name, parent.phase
                )
                spec = with_model_address(spec, field, parent.spec.model.uri, parent.spec.model.revision)
                stand_ins.append(field)
    return spec, stand_ins
