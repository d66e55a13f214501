"""The models that a spec names: the one that it trains, and the others, which are a teacher and reward models.

Each is known by the path of the field that holds its address.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from finetune_api.errors import JobError
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec

MODEL_FIELD = "spec.model.uri"
TEACHER_FIELD = "spec.teacher.uri"
_TRUST_ADVICE = re.compile(r"read (it|its code), then set spec\.model\.trustRemoteCode")
_NO_REMOTE_CODE = "only spec.model may run code of its own, so name a model that needs none"


def grader_field(index: int) -> str:
    return f"spec.graders[{index}].model"


def named_models(spec: FineTuneJobSpec) -> dict[str, ModelSpec]:
    return {MODEL_FIELD: spec.model, **other_models(spec)}


def other_models(spec: FineTuneJobSpec) -> dict[str, ModelSpec]:
    """Returns the models that the job runs without training them. They share its cache, and never run remote code."""
    models, cache_uri = {}, spec.model.cache_uri
    if spec.teacher:
        models[TEACHER_FIELD] = ModelSpec(uri=spec.teacher.uri, revision=spec.teacher.revision, cache_uri=cache_uri)
    for index, grader in enumerate(spec.graders or ()):
        if grader.model:
            models[grader_field(index)] = ModelSpec(uri=grader.model, cache_uri=cache_uri)
    return models


def awaited_jobs(spec: FineTuneJobSpec) -> dict[str, str]:
    """Returns the name of the job in each field that holds job://name."""
    return {field: name for field, model in named_models(spec).items() if (name := model.parent_job)}


def with_model_address(spec: FineTuneJobSpec, field: str, uri: str, revision: str | None = None) -> FineTuneJobSpec:
    """Returns the spec with another address in one field. A grader has no revision, so it ignores that."""
    source = {"uri": uri} | ({"revision": revision} if revision else {})
    if field == MODEL_FIELD:
        return spec.model_copy(update={"model": spec.model.model_copy(update=source)})
    if field == TEACHER_FIELD and spec.teacher:
        return spec.model_copy(update={"teacher": spec.teacher.model_copy(update=source)})
    graders = [
        grader.model_copy(update={"model": uri}) if grader_field(index) == field else grader
        for index, grader in enumerate(spec.graders or ())
    ]
    return spec.model_copy(update={"graders": graders})


def with_job_outputs(spec: FineTuneJobSpec, outputs: Mapping[str, str]) -> FineTuneJobSpec:
    """Replaces each job://name by that job's output, if `outputs` has it under the job's name."""
    for field, name in awaited_jobs(spec).items():
        if name in outputs:
            spec = with_model_address(spec, field, outputs[name])
    return spec


@contextmanager
def errors_about(field: str, instead_of: str = MODEL_FIELD) -> Iterator[None]:
    """Makes the errors of code that was written for one field, usually the model's, name another field."""
    try:
        yield
    except JobError as error:
        if error.field == instead_of:
            error.field = field
            message = error.message.replace("set model.uri", f"set {field.removeprefix('spec.')}")
            error.message = _TRUST_ADVICE.sub(_NO_REMOTE_CODE, message)
        raise
