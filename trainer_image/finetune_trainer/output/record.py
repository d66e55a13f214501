"""run.json: what an output was trained from, how, and whether it is finished."""

import json
from datetime import datetime
from importlib import metadata
from pathlib import Path
from posixpath import relpath
from typing import Any, get_args

from pydantic import ConfigDict, Field, ValidationError, field_validator
from upath import UPath

from finetune_api import __version__
from finetune_api.assignment import IMAGE_ID_FILE
from finetune_api.base import ApiModel
from finetune_api.errors import NEW_OUTPUT_ADVICE, HoldsAnotherRun
from finetune_api.facts import Facts
from finetune_api.metrics import LOWEST_LOSS, BestMetricField
from finetune_api.paths import ConfinedPath
from finetune_api.printable import printable
from finetune_api.progress import Progress, RuntimeReport, StepProgress
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Quantization
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_identity import KnownFiles
from finetune_trainer.data.sources.other_model import ModelIdentity
from finetune_trainer.data.sources.parent import Parent
from finetune_trainer.output.answer_summary import AnswerSummary
from finetune_trainer.output.files import Digest, read_if_present
from finetune_trainer.output.foreign_files import refuse_links_out
from finetune_trainer.output.metrics import METRICS_NAME, HeldOutMetrics
from finetune_trainer.output.samples import ShownGroup
from finetune_trainer.output.worst_examples import WorstExample

RECORD_NAME = "run.json"
FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "peft", "accelerate")


class AttemptStart(ApiModel):
    """One attempt that reached training."""

    attempt: int
    time: datetime
    from_step: int
    hardware: str
    seconds: float | None = None
    """The attempt's duration. It is None while the attempt runs, and if its end was not recorded."""
    submitter: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """Who submitted the job that made this attempt. A local run has no submitter."""


class ExportCheckResult(ApiModel):
    """An exported folder's loss on the start of one example, beside that of the model that was trained.

    A model with a sequence head has its mean absolute score in place of the loss.
    """

    trained_loss: float | None = None
    loaded_loss: float | None = None
    trained_score: float | None = Field(default=None, exclude_if=lambda value: value is None)
    loaded_score: float | None = Field(default=None, exclude_if=lambda value: value is None)
    not_loaded: str | None = None
    """Why the folder was not run on that example."""
    weights_compared: bool = False
    """Whether stock transformers loaded the folder's weights, and their checksums matched the trainer's."""


class RunRecord(ApiModel):
    model_config = ConfigDict(extra="ignore")

    format_version: int = FORMAT_VERSION
    name: str
    submitter: str | None = None
    """Who submitted the job that trained from step 0. Those who resumed the run are in `starts`."""
    spec: dict[str, Any]
    """The job's spec, with every default filled in."""
    parent: Parent | None = None
    base_uri: str | None = None
    """The address of the whole base model, with spec.model.uri as the fallback. The next three fields describe it."""
    model_commit: ConfinedPath | None
    model_hash: str
    model_files: KnownFiles | None = None
    """The hash of each of the model's files. In a record without these, `model_hash` covers samples of the weights."""
    adapter_hash: str | None = None
    """The hash of the adapter that the run started from."""
    other_models: dict[str, ModelIdentity] = Field(default={}, exclude_if=lambda models: not models)
    """The teacher and the reward models, by the spec field that names each."""
    data_hash: str
    inputs_hash: str | None = None
    """The hash of the data files, the tokenizer's files and the settings from which the examples were made."""
    code_hash: str | None = None
    """The hash of the names and the contents of the files in spec.code."""
    chat_template: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """The text that was read from the address in model.chatTemplate."""
    graded_rows_hash: str | None = None
    """The hash of what graders get from the rows. `data_hash` misses a column that is not tokenized."""
    token_rules: int = 1
    """The version of the rules for choosing and tokenizing data under which the run began."""
    facts: Facts
    versions: dict[str, str]
    plan: dict[str, Any]
    runtime: RuntimeReport
    patches: list[str]
    total_steps: int
    eval_loss_before: float | None
    eval_metrics_before: dict[str, float] = {}
    """The objective's own held-out metrics before step 1, under their names in metrics.jsonl."""
    best_metric: BestMetricField = LOWEST_LOSS
    starts: list[AttemptStart]
    image_id: str | None = None
    """The latest attempt's image, by digest, as the node reported it."""
    peak_memory_bytes: int | None = None
    """The peak memory of rank 0 in the latest attempt, up to its last step."""
    final: Progress | None = None
    export: dict[ConfinedPath, Digest] | None = None
    """The digest of every exported file. Writing this field commits the export."""
    export_checks: dict[str, ExportCheckResult] = {}
    """The result of the export check, by the folder's name."""
    worst_examples: list[WorstExample] = []
    """The held-out examples with the highest loss at the exported step."""
    answers: AnswerSummary | None = None
    """With graders, a summary of the held-out answers at the exported step."""
    samples: list[ShownGroup] = Field(default=[], exclude_if=lambda groups: not groups)
    """Some of the sampled answers, from the first step to the last."""

    @field_validator("spec")
    @classmethod
    def _has_known_quantization(cls, spec: dict[str, Any]) -> dict[str, Any]:
        model = spec.get("model")
        if isinstance(model, dict) and model.get("quantization") not in (None, *get_args(Quantization)):
            raise ValueError("this version does not know its model.quantization")
        return spec

    @property
    def quantization(self) -> Quantization | None:
        quantization: Quantization | None = self.spec["model"].get("quantization")
        return quantization

    @property
    def last_step(self) -> int:
        """The last step of the run, which is less than `total_steps` if it was stopped early."""
        return self.final.progress.step if self.final and self.final.progress else self.total_steps

    @property
    def exported_step(self) -> int:
        chosen = self.final.progress.exported_step if self.final and self.final.progress else None
        return chosen or self.last_step

    @property
    def base_address(self) -> str:
        return self.base_uri or str(self.spec["model"]["uri"])

    @property
    def expected_base(self) -> ExpectedBase:
        return ExpectedBase(self.model_commit, self.model_files, self.model_hash)

    @property
    def held_out_before(self) -> HeldOutMetrics:
        return HeldOutMetrics(self.eval_loss_before, self.eval_metrics_before)

    def with_start(self, start: AttemptStart) -> "RunRecord":
        """Returns the record with one more start. A start from step 0 keeps no earlier work, so it begins the run."""
        starts = [*self.starts, start]
        submitter = next((each.submitter for each in reversed(starts) if each.from_step == 0), None)
        return self.model_copy(update={"starts": starts, "submitter": submitter})

    def began_after(self, ended: datetime | None, final: StepProgress | None) -> bool:
        """Returns whether this is a later run than that of a job which ended at that time, with that progress.

        A node's clock may be ahead of the operator's, so a run with the job's final step and loss counts as the job's
        own, whatever the times say.
        """
        own = self.final.progress if self.final else None
        is_same = own is not None and final is not None and (own.step, own.loss) == (final.step, final.loss)
        return ended is not None and self.starts[0].time > ended and not is_same

    def is_same_address(self, stored: str | None, address: str, output_uri: str) -> bool:
        """Returns whether `address` is the one in the run's spec, even if it has moved together with the output."""
        if stored is None:
            return False
        return stored == address or relpath(stored, self.spec["output"]["uri"]) == relpath(address, output_uri)

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def read_record(output: UPath) -> RunRecord | None:
    refuse_links_out(output, [RECORD_NAME, METRICS_NAME])
    content = read_if_present(output / RECORD_NAME)
    if content is None:
        return None
    cause = ""
    try:
        record = RunRecord.model_validate(json.loads(content))
    except ValidationError as error:
        record, cause = None, f" ({printable(error.errors()[0]['msg']):.200})"
    except ValueError:
        record = None
    if record is None or record.format_version != FORMAT_VERSION:
        problem = f"{output / RECORD_NAME} is damaged, or is not in format {FORMAT_VERSION}{cause}"
        message = f"{problem}; restore it, or leave that output and {NEW_OUTPUT_ADVICE}"
        raise HoldsAnotherRun(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    return record


def resolved_spec(spec: FineTuneJobSpec) -> dict[str, Any]:
    return spec.resolved().model_dump(mode="json", exclude={"pod"}, exclude_none=True)


def image_id() -> str | None:
    file = Path(IMAGE_ID_FILE)
    if not file.exists():
        return None
    return file.read_text() or None


def library_versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"finetune-operator": __version__, **installed}
