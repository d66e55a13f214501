"""The model that is evaluated, and the runs that made it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from finetune_api.chains import refuse_parent_without_model
from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import DOWNLOADED
from finetune_client.cluster import ClusterClient
from finetune_client.job import Job
from finetune_operator.inputs.records import KUEUE_PREFIX
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import require_config
from finetune_trainer.data.sources.model_folder import stored_model
from finetune_trainer.output.origins import Origin, StoredAdapter, StoredCheckpoint, WholeModel, find_origin
from finetune_trainer.output.record import RunRecord, read_record

_MAX_STAGES = 8
"""The most earlier stages that are looked up. A limit also ends a loop of outputs that name each other."""


@dataclass(frozen=True)
class Subject:
    uri: str
    name: str = "model"
    run: FineTuneJobSpec | None = None
    """The spec of the run that made the model, or None for a model from elsewhere."""
    facts: Facts | None = None
    is_adapter: bool = False
    earlier_runs: list[FineTuneJobSpec] = field(default_factory=list)
    """The earlier stages that can still be found, the latest first."""
    queue_labels: dict[str, str] = field(default_factory=dict)
    """The labels with which Kueue admitted the job that made the model."""
    is_job: bool = False
    """Whether `run` comes from a job in the cluster, and not from a file that anyone may have written."""
    code_hash: str | None = None
    outputs: int | None = None
    """The number of scores that a model from elsewhere gives a sequence, if it is a classifier or a reward model."""


def subject_of_job(cluster: ClusterClient, job: Job) -> Subject:
    """Describes a job's result without reading its files, so the job need not have ended yet."""
    refuse_parent_without_model(job.name, job.spec)
    labels = job.body["metadata"].get("labels") or {}
    return Subject(
        uri=f"job://{job.name}",
        name=job.name,
        run=job.spec,
        facts=job.status.facts,
        is_adapter=job.spec.lora is not None,
        earlier_runs=list(_earlier_jobs(cluster, job.spec)),
        queue_labels={key: value for key, value in labels.items() if key.startswith(KUEUE_PREFIX)},
        is_job=True,
    )


def subject_at(uri: str, claims: Mapping[str, str]) -> Subject:
    """Describes an output, one of its models or checkpoints, or any other model. No code in it is run."""
    origin = find_origin(ModelSpec(uri=uri), claims)
    record = _record_of(origin, claims)
    if record is None:
        if origin.spec.uri.rstrip("/") != uri.rstrip("/"):
            problem = f"{uri} has a run.json that this version cannot read, so the run's settings are unknown"
            fix = f"restore that file, upgrade finetune-operator, or name {origin.spec.uri} to evaluate without them"
            raise JobError(Reason.MODEL_UNSUPPORTED, f"{problem}; {fix}", "spec.model.uri")
        if isinstance(origin, WholeModel) and not uri.startswith(DOWNLOADED):
            # An output whose job never began has no run.json, and its rows must not be blamed for that.
            require_config(stored_model(origin.spec, claims).files)
        return Subject(uri, is_adapter=isinstance(origin, StoredAdapter), outputs=_outputs_of(origin, claims))
    run = _spec_of(record)
    is_adapter = run.lora is not None and not isinstance(origin, WholeModel)
    earlier_runs = list(_earlier_runs(record, claims))
    return Subject(uri, record.name, run, record.facts, is_adapter, earlier_runs, code_hash=record.code_hash)


def _outputs_of(origin: Origin, claims: Mapping[str, str]) -> int | None:
    # A hub model may be within the reach of the cluster alone. If it is within nobody's, the job says so.
    with suppress(JobError):
        folder = origin.folder.path if isinstance(origin, StoredAdapter) else peek_model(origin.spec, claims).path
        if head := ClassifierConfig.read(folder):
            return len(head.names)
    return None


def _record_of(origin: Origin, claims: Mapping[str, str]) -> RunRecord | None:
    if isinstance(origin, StoredCheckpoint):
        return origin.record
    if origin.parent is None or origin.parent.name is None:
        return None
    return read_record(resolve_mounted(origin.parent.uri, claims, {}).parent)


def _spec_of(record: RunRecord) -> FineTuneJobSpec:
    """Returns the run's spec. The trainer records no pod settings, so any that the file has are not to be trusted."""
    try:
        return FineTuneJobSpec.model_validate(record.spec | {"pod": {}}, extra="ignore")
    except ValueError as error:
        message = f"the run {record.name!r:.80} has settings that this version cannot read; upgrade finetune-operator"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri") from error


def _earlier_jobs(cluster: ClusterClient, spec: FineTuneJobSpec) -> Iterator[FineTuneJobSpec]:
    for _ in range(_MAX_STAGES):
        body = cluster.find_job(spec.model.parent_job) if spec.model.parent_job else None
        if body is None:
            return
        spec = Job(body).spec
        yield spec


def _earlier_runs(record: RunRecord, claims: Mapping[str, str]) -> Iterator[FineTuneJobSpec]:
    # An earlier stage only suggests column names, and its output may have been deleted or be out of reach.
    with suppress(JobError):
        for _ in range(_MAX_STAGES):
            if record.parent is None or record.parent.name is None:
                return
            earlier = _record_of(find_origin(ModelSpec(uri=record.parent.uri), claims), claims)
            if earlier is None:
                return
            record = earlier
            yield _spec_of(record)
