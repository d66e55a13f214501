"""The FineTuneJob spec as a whole."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit
from finetune_api.spec.grading import MAX_GRADERS, CodeSpec, GenerationSpec, Grader
from finetune_api.spec.hardware import ResourcesSpec, RuntimeSpec
from finetune_api.spec.output import CheckpointSpec, MonitoringSpec, OutputSpec
from finetune_api.spec.pod import PodSpec
from finetune_api.spec.sources import PROMPT_WITH_COMPLETION, DatasetSpec, ModelSpec
from finetune_api.spec.training import SAMPLES_ANSWERS, SAMPLING_OBJECTIVE, LoraSpec, TrainingSpec

MAX_SECONDS = 2**31 - 1

_NEEDS_HELD_OUT_ROWS = (
    "output.select best and training.earlyStoppingPatience need held-out rows; set dataset.evalFraction or evalUri"
)
_NOTHING_TO_GRADE = "graders score the answers to held-out rows; set dataset.evalFraction or evalUri"
_GENERATION_NEEDS_GRADERS = "generation has no effect without graders; add graders: [{builtin: exact-match}]"
_GRADERS_NEED_A_GENERATOR = "a masked language model generates no answers for graders to score; remove graders"
_HOLDS_OUT_ROWS = (
    "has(self.dataset.evalUri) || (has(self.dataset.evalFraction) && self.dataset.evalFraction > 0.0)"
    " || (has(self.training.maxSteps) && self.training.maxSteps == 0)"
)
_SAMPLES_NEED_GRADERS = f"{SAMPLING_OBJECTIVE} takes its rewards from graders; add graders: [{{builtin: exact-match}}]"
_SAMPLES_WITH_DROPOUT = (
    f"with dropout, {SAMPLING_OBJECTIVE} would train another model than the one that it samples; remove lora.dropout"
)
_PROMPT_WITHOUT_ANSWER = f"{PROMPT_WITH_COMPLETION} in dataset.columns, except with {SAMPLING_OBJECTIVE}"
_COLUMNS_HAVE_AN_ANSWER = (
    "!has({0}.columns) || !has({0}.columns.prompt) || has({0}.columns.completion) || has({0}.columns.chosen)"
)
_VLLM_NEEDS_SAMPLES = f"runtime.sampler vllm needs {SAMPLING_OBJECTIVE}; held-out answers use the built-in sampler"
_VLLM_WITHOUT_NF4 = "vLLM cannot hold the same 4-bit weights as the trainer; set runtime.sampler to auto"
_QUANTIZATION_NEEDS_LORA = "model.quantization needs lora, since 4-bit weights cannot be trained; add lora: {}"


class FineTuneJobSpec(ApiModel):
    """What to fine-tune, on which data, and where the result goes."""

    # The planner or the validators below check these rules too, because `finetune run` has no API server to apply them.
    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            (
                "type(self.resources.gpus) == string || type(self.runtime.contextParallel) == string"
                " || self.runtime.contextParallel < 1 || self.resources.gpus % self.runtime.contextParallel == 0",
                "resources.gpus must be a multiple of runtime.contextParallel",
            ),
            (
                "type(self.resources.gpus) == string || self.resources.gpus > 0"
                " || !self.runtime.attention.startsWith('flash')",
                "flash attention needs a GPU; with resources.gpus 0 set runtime.attention to auto or sdpa",
            ),
            (
                f"(self.output.select == 'last' && !has(self.training.earlyStoppingPatience)) || {_HOLDS_OUT_ROWS}",
                _NEEDS_HELD_OUT_ROWS,
            ),
            (f"!has(self.graders) || {SAMPLES_ANSWERS} || {_HOLDS_OUT_ROWS}", _NOTHING_TO_GRADE),
            (f"!({SAMPLES_ANSWERS}) || has(self.graders)", _SAMPLES_NEED_GRADERS),
            (f"!({SAMPLES_ANSWERS}) || !has(self.lora) || self.lora.dropout == 0.0", _SAMPLES_WITH_DROPOUT),
            (
                f"{SAMPLES_ANSWERS} || (({_COLUMNS_HAVE_AN_ANSWER.format('self.dataset')}) && "
                f"(!has(self.dataset.mix) || self.dataset.mix.all(s, {_COLUMNS_HAVE_AN_ANSWER.format('s')})))",
                _PROMPT_WITHOUT_ANSWER,
            ),
            (f"self.runtime.sampler != 'vllm' || {SAMPLES_ANSWERS}", _VLLM_NEEDS_SAMPLES),
            ("self.runtime.sampler != 'vllm' || !has(self.model.quantization)", _VLLM_WITHOUT_NF4),
            ("!has(self.generation) || has(self.graders)", _GENERATION_NEEDS_GRADERS),
            ("!has(self.graders) || self.training.objective != 'masked-lm'", _GRADERS_NEED_A_GENERATOR),
            ("!has(self.model.quantization) || has(self.lora)", _QUANTIZATION_NEEDS_LORA),
        )
    )

    model: ModelSpec
    dataset: DatasetSpec
    output: OutputSpec
    lora: LoraSpec | None = None
    training: TrainingSpec = TrainingSpec()
    graders: Annotated[list[Grader] | None, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = Field(
        default=None, min_length=1, max_length=MAX_GRADERS
    )
    """How answers are scored. With graders, the model answers each held-out prompt before step 1 and at every
    evaluation. The mean score is evalScore, which then decides output.select best, early stopping and the verdict.
    With grpo, an answer's score is also its reward.
    """
    code: CodeSpec | None = None
    generation: GenerationSpec | None = None
    resources: ResourcesSpec = ResourcesSpec()
    runtime: RuntimeSpec = RuntimeSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    monitoring: MonitoringSpec = MonitoringSpec()
    suspend: Annotated[bool, Edit.ALWAYS, Affects.NOTHING] = False
    """Save a checkpoint and free the GPUs. Set it to false to resume."""
    stop: Annotated[bool, Edit.ALWAYS, Affects.NOTHING] = False
    """End the run at its current step, export that step and succeed. A suspended job is started again for the export.
    """
    max_restarts: Annotated[int, Edit.ALWAYS, Affects.NOTHING] = Field(default=3, ge=0, le=1000)
    """How many times the job is restarted after a crash. The count is reset after an hour of training that saved a
    checkpoint. Lost nodes and evictions are not counted, except evictions for a full disk.
    """
    active_deadline_seconds: Annotated[int | None, Edit.ALWAYS, Affects.NOTHING] = Field(
        default=None, ge=1, le=MAX_SECONDS
    )
    """Save a checkpoint and fail the job this many seconds after it was created or last resumed."""
    ttl_seconds_after_finished: Annotated[int | None, Edit.ALWAYS, Affects.NOTHING] = Field(
        default=None, ge=0, le=MAX_SECONDS
    )
    """Delete the job this many seconds after it ends. Its output is kept."""
    pod: Annotated[PodSpec, Edit.WHILE_IDLE, Affects.NOTHING] = PodSpec()

    @property
    def is_suspended(self) -> bool:
        """Whether the job should be suspended.

        `stop` overrides `suspend`, because the job has to run again to export.
        """
        return self.suspend and not self.stop

    @property
    def needs_held_out_rows(self) -> bool:
        selects = self.output.select == "best" or self.training.early_stopping_patience is not None
        only_grades_them = bool(self.graders) and not self.training.samples_answers
        return selects or only_grades_them or self.training.only_evaluates

    @property
    def holds_out_all_rows(self) -> bool:
        """Whether the whole dataset is evaluated, as in a job of no steps that names no held-out rows."""
        return self.training.only_evaluates and not (self.dataset.eval_uri or self.dataset.eval_fraction)

    def with_output(self, uri: str) -> Self:
        return self.model_copy(update={"output": self.output.model_copy(update={"uri": uri})})

    def resolved(self) -> Self:
        """Returns a copy with the defaults that depend on other fields filled in."""
        training = self.training.resolved(lora=self.lora is not None)
        generation = self.generation or (GenerationSpec() if self.graders else None)
        return self.model_copy(update={"training": training, "generation": generation})

    @model_validator(mode="after")
    def _has_held_out_rows(self) -> Self:
        has_rows = self.dataset.eval_uri or self.dataset.eval_fraction or self.holds_out_all_rows
        if self.needs_held_out_rows and not has_rows:
            only_grades_them = self.graders and not self.training.samples_answers
            raise ValueError(_NOTHING_TO_GRADE if only_grades_them else _NEEDS_HELD_OUT_ROWS)
        return self

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.runtime.sampler == "vllm" and self.model.quantization:
            raise ValueError(_VLLM_WITHOUT_NF4)
        if self.training.samples_answers:
            if not self.graders:
                raise ValueError(_SAMPLES_NEED_GRADERS)
            if self.lora and self.lora.dropout:
                raise ValueError(_SAMPLES_WITH_DROPOUT)
        elif self.runtime.sampler == "vllm":
            raise ValueError(_VLLM_NEEDS_SAMPLES)
        elif any(own.columns and own.columns.names_only_a_prompt for own in (self.dataset, *(self.dataset.mix or ()))):
            raise ValueError(_PROMPT_WITHOUT_ANSWER)
        return self

    @model_validator(mode="after")
    def _can_generate(self) -> Self:
        if self.generation and not self.graders:
            raise ValueError(_GENERATION_NEEDS_GRADERS)
        if self.graders and self.training.objective == "masked-lm":
            raise ValueError(_GRADERS_NEED_A_GENERATOR)
        return self

    @model_validator(mode="after")
    def _quantizes_only_what_is_frozen(self) -> Self:
        if self.model.quantization and self.lora is None:
            raise ValueError(_QUANTIZATION_NEEDS_LORA)
        return self
