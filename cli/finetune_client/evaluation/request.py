"""Turns a request to evaluate into a job: decides where it runs, and fits it to the rows."""

import importlib.util
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from finetune_api.errors import ClusterError, JobError
from finetune_api.manifest import Manifest
from finetune_api.overrides import Override
from finetune_api.reasons import Reason
from finetune_api.spec.training import objective_to_evaluate_pairs
from finetune_api.uris import parse_uri
from finetune_client.addresses import job_address
from finetune_client.cluster import ClusterClient
from finetune_client.evaluation.job import Evaluation
from finetune_client.evaluation.readings import Reading, held_out_split, possible_readings, why_rows_do_not_fit
from finetune_client.evaluation.subject import Subject, subject_at, subject_of_job
from finetune_client.files.access import FileAccess
from finetune_client.job import Job
from finetune_client.submission import submit_all

logger = logging.getLogger(__name__)

_ROWS_NOT_READ = "The job reads the rows as the run did, from the default split, since %s."
_ADDRESSES_ARE_MIXED = (
    "another address is in a cluster. To evaluate in the cluster, give only pvc:// or s3:// addresses (`kubectl "
    "finetune cp` copies files there). To evaluate here, copy the other files to this machine, or pass --mount "
    "CLAIM=FOLDER"
)
_RUNS_ONLY_IN_CLUSTER = (
    "the client evaluates in the cluster. Give a pvc:// or s3:// address (`Client.cp` copies files to a claim), or "
    "run `finetune evaluate`"
)


def plan_evaluation(
    access: FileAccess,
    source: str,
    data: str,
    to: str,
    overrides: Sequence[Override],
    *,
    trust_code: bool,
    may_run_here: bool = True,
) -> Evaluation:
    """With `may_run_here`, the evaluation runs in the cluster only if one of its addresses is there."""
    for name, address in {"OUTPUT": source, "--data": data, "--to": to}.items():
        if not address:  # An unset variable in a script would otherwise name the current folder.
            raise JobError(Reason.INVALID_SPEC, "it is empty", name)
    source = job_address(source, access)
    addresses = {
        name: access.stored_address(address) if "://" in address else str(Path(address).expanduser().absolute())
        for name, address in {"OUTPUT": source, "--data": data, "--to": to.rstrip("/") or to}.items()
    }
    try:
        parsed = [parse_uri(address) for address in addresses.values()]
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, str(error)) from error
    in_cluster = not may_run_here
    in_cluster |= any(uri.scheme in ("pvc", "configmap") and not access.has_local_folder(uri.root) for uri in parsed)
    in_cluster |= source.startswith("job://") and all(uri.scheme in ("s3", "hf") for uri in parsed)
    subject = _subject(access, source, addresses["OUTPUT"], in_cluster=in_cluster)
    if in_cluster:
        _refuse_local_paths(addresses, subject, _ADDRESSES_ARE_MIXED if may_run_here else _RUNS_ONLY_IN_CLUSTER)
    return Evaluation(subject, addresses["--data"], addresses["--to"], overrides, trust_code, in_cluster)


def _subject(access: FileAccess, source: str, address: str, *, in_cluster: bool) -> Subject:
    if not source.startswith("job://"):
        return access.reading(lambda claims: subject_at(address, claims))
    name, _, inside = source.removeprefix("job://").partition("/")
    job = Job(access.connect().get_job(name))
    of_job = subject_of_job(access.connect(), job)
    if in_cluster and not inside.strip("/"):
        return of_job
    readable = access.resolve(source)  # This refuses an output that holds another job's work.
    stored = access.reading(lambda claims: subject_at(readable, claims))
    return replace(of_job, uri=address, is_adapter=stored.is_adapter)


def _refuse_local_paths(addresses: Mapping[str, str], subject: Subject, advice: str) -> None:
    volumes = [mount.mount_path for mount in subject.run.pod.volume_mounts] if subject.run else []
    for name, address in addresses.items():
        is_jobs_own = name == "OUTPUT" and subject.uri.startswith("job://")
        if "://" not in address and not is_jobs_own and not any(map(PurePosixPath(address).is_relative_to, volumes)):
            raise JobError(Reason.INVALID_SPEC, f"{address} is on this machine, and {advice}", name)


def evaluation_manifest(evaluation: Evaluation, access: FileAccess) -> Manifest:
    readings = possible_readings(evaluation.subject, has_graders=not evaluation.removes_graders)
    evaluation.require_consent(evaluation.manifest(readings[0]).spec)
    reading = readings[0]
    if obstacle := _why_rows_are_not_read_here(evaluation):
        logger.info(_ROWS_NOT_READ, obstacle)
    else:
        try:
            evaluation, reading = access.reading(lambda claims: _fitted_to_rows(evaluation, readings, claims))
        except ClusterError as error:
            if error.status != 403:
                raise
            logger.info(_ROWS_NOT_READ, error)
    manifest = evaluation.manifest(reading)
    evaluation.require_consent(manifest.spec)
    if note := evaluation.system_prompt_note(reading):
        logger.warning("%s", note)
    _describe(evaluation, manifest, is_as_trained=reading == readings[0])
    return manifest


def _why_rows_are_not_read_here(evaluation: Evaluation) -> str | None:
    if not evaluation.in_cluster:
        return None
    if not evaluation.data.startswith("pvc://"):
        return "only the cluster may have access to them"
    return None if importlib.util.find_spec("pyarrow") else "looking at them first needs finetune-operator[trainer]"


def _fitted_to_rows(
    evaluation: Evaluation, readings: list[Reading], claims: Mapping[str, str]
) -> tuple[Evaluation, Reading]:
    """Returns the evaluation with its split, and the first reading that the rows fit."""
    from finetune_trainer.objectives.objective import find_objective  # It needs finetune-operator[trainer].

    evaluation = replace(evaluation, split=held_out_split(evaluation.manifest(readings[0]).spec, claims))
    problems = []
    for reading in readings:
        try:
            problem = why_rows_do_not_fit(evaluation.manifest(reading).spec, claims)
        except JobError as error:
            if error.reason != Reason.INVALID_SPEC:
                raise
            problem = error  # A --set that suits the run's own columns may contradict those of this reading.
        if problem is None:
            return evaluation, reading
        problems.append(problem)
    first = problems[0]
    if "column" not in f"{first.field} {first.message}":
        raise first
    example = find_objective(evaluation.manifest(readings[0]).spec.training).encoder.shapes.example_columns
    advice = f"To name the columns, pass --set 'dataset.columns={example}'"
    raise JobError(first.reason, f"{first.message.rstrip('.')}. {advice}", "--data")


def _describe(evaluation: Evaluation, manifest: Manifest, *, is_as_trained: bool) -> None:
    """Says what the command has chosen that neither the run nor the user did."""
    spec, run = manifest.spec, evaluation.subject.run
    if run is None:
        logger.info("No run.json comes with this model, so no run's columns, system prompt or graders are applied.")
    if evaluation.split:
        logger.info("Evaluating the %s split. To choose another, pass --set dataset.split=NAME.", evaluation.split)
    if run and not is_as_trained:
        columns = spec.dataset.columns
        named = ", ".join(f"{role}: {name}" for role, name in columns.to_wire().items()) if columns else None
        logger.info("The rows are read with the columns %s.", f"{{{named}}}" if named else "that they have")
    for_pairs, note = objective_to_evaluate_pairs(run.training.objective if run else None)
    if note and spec.training.objective == for_pairs:
        logger.info("%s", note)


def submit_evaluation(cluster: ClusterClient, manifest: Manifest, *, new_output: bool) -> Job:
    # An ended job is replaced, or its old result would be shown though the rows may have changed since.
    ((job, change),) = submit_all(cluster, [manifest], replace=True, new_output=new_output)
    logger.info("The evaluation is the job %s (%s). Ctrl-C leaves it running.", job.name, change)
    return job
