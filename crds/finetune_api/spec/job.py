"""The FineTuneJob spec as a whole."""

from typing import Annotated, Self

from pydantic import ConfigDict, Field, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit
from finetune_api.spec.grading import MAX_GRADERS, CodeSpec, GenerationSpec, Grader
from finetune_api.spec.hardware import ResourcesSpec, RuntimeSpec
from finetune_api.spec.output import CheckpointSpec, MonitoringSpec, OutputSpec
from finetune_api.spec.pod import PodSpec
from finetune_api.spec.sources import PROMPT_WITH_COMPLETION, DatasetSpec, ModelSpec, TeacherSpec
from finetune_api.spec.training import (
    CAN_GENERATE,
    HAS_TEACHER,
    IMITATES_ROWS,
    READS_LABELS,
    SAMPLES_ANSWERS,
    SAMPLING_OBJECTIVES,
    SCORES_FIRST,
    TAKES_REWARDS,
    LoraSpec,
    TrainingSpec,
)
from finetune_api.uris import OBJECT_NAME

MAX_SECONDS = 2**31 - 1

_NEEDS_HELD_OUT_ROWS = (
    "output.select best and training.earlyStoppingPatience need held-out rows; set dataset.evalFraction or evalUri"
)
_NOTHING_TO_GRADE = "graders score the answers to held-out rows; set dataset.evalFraction or evalUri"
_GENERATION_NEEDS_GRADERS = "generation has no effect without graders; add graders: [{builtin: exact-match}]"
_GRADERS_NEED_A_GENERATOR = (
    "a masked language model, a classifier or a reward model generates no answers to grade; remove graders"
)
_HOLDS_OUT_ROWS = (
    "has(self.dataset.evalUri) || (has(self.dataset.evalFraction) && self.dataset.evalFraction > 0.0)"
    " || (has(self.training.maxSteps) && self.training.maxSteps == 0)"
)
_SAMPLES_NEED_GRADERS = "the objective grpo takes its rewards from graders; add graders: [{builtin: exact-match}]"
_SAMPLES_WITH_DROPOUT = (
    "with dropout, the job would train another model than the one that it samples; remove lora.dropout"
)
_PROMPT_WITHOUT_ANSWER = f"{PROMPT_WITH_COMPLETION} in dataset.columns, except with {SAMPLING_OBJECTIVES}"
_COLUMNS_HAVE_AN_ANSWER = (
    "!has({0}.columns) || !has({0}.columns.prompt) || has({0}.columns.completion) || has({0}.columns.chosen)"
)
_COLUMNS_HAVE_NO_LABEL = "!has({0}.columns) || !has({0}.columns.label)"
_LABEL_NEEDS_CLASSIFICATION = "columns.label needs the objective classification"
_TRAIN_ON_NEEDS_CHATS = (
    "dataset.trainOn applies only to the objective causal-lm, and to distillation without onPolicy; remove it"
)
_NEEDS_TEACHER = "the objective distillation needs a model to imitate; add teacher: {uri: ...}"
_TEACHER_NEEDS_DISTILLATION = "teacher has no effect without training.objective distillation"
_VLLM_NEEDS_SAMPLES = f"runtime.sampler vllm needs {SAMPLING_OBJECTIVES}; otherwise the built-in sampler is used"
_VLLM_WITHOUT_NF4 = "vLLM cannot hold the same quantized weights as the trainer; set runtime.sampler to auto"
_VLLM_WITHOUT_MODULES = "vLLM cannot load an adapter with lora.trainModules; set runtime.sampler to auto"
_RESIZE_NEEDS_STEPS = "a job of no steps saves no checkpoint to resume at another size; remove resources.maxGpus"
_FREEZE_WITH_LORA = "with lora the whole base is frozen; remove training.freeze, and name what to train in lora"
_QUANTIZATION_NEEDS_LORA = "model.quantization needs lora, since quantized weights cannot be trained; add lora: {}"
_FP8_WITH_QUANTIZATION = "fp8 would round the quantized weights a second time; remove one of the two settings"
_FP8_WITH_COMPARISONS = (
    "this objective compares the log-probabilities of two passes, and fp8's rounding would swamp their difference;"
    " set runtime.precision to auto"
)
_NOTHING_TO_PUBLISH = "with training.maxSteps 0 the job exports no model; remove output.publish"


def _for_every_source(rule: str) -> str:
    """Applies a CEL rule, in which {0} is a source, to the dataset and to each source of its mix."""
    return (
        f"(({rule.format('self.dataset')}) && (!has(self.dataset.mix) || self.dataset.mix.all(s, {rule.format('s')})))"
    )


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
                "type(self.resources.gpus) == string || type(self.runtime.expertParallel) == string"
                " || self.runtime.expertParallel < 1 || self.resources.gpus % self.runtime.expertParallel == 0",
                "resources.gpus must be a multiple of runtime.expertParallel",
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
            (f"!has(self.graders) || {TAKES_REWARDS} || {_HOLDS_OUT_ROWS}", _NOTHING_TO_GRADE),
            (f"!({TAKES_REWARDS}) || has(self.graders)", _SAMPLES_NEED_GRADERS),
            (f"!{SAMPLES_ANSWERS} || !has(self.lora) || self.lora.dropout == 0.0", _SAMPLES_WITH_DROPOUT),
            (f"{SAMPLES_ANSWERS} || {_for_every_source(_COLUMNS_HAVE_AN_ANSWER)}", _PROMPT_WITHOUT_ANSWER),
            (f"{READS_LABELS} || {_for_every_source(_COLUMNS_HAVE_NO_LABEL)}", _LABEL_NEEDS_CLASSIFICATION),
            (f"self.dataset.trainOn == 'answers' || {IMITATES_ROWS}", _TRAIN_ON_NEEDS_CHATS),
            (f"!({HAS_TEACHER}) || has(self.teacher)", _NEEDS_TEACHER),
            (f"{HAS_TEACHER} || !has(self.teacher)", _TEACHER_NEEDS_DISTILLATION),
            (f"self.runtime.sampler != 'vllm' || {SAMPLES_ANSWERS}", _VLLM_NEEDS_SAMPLES),
            ("self.runtime.sampler != 'vllm' || !has(self.model.quantization)", _VLLM_WITHOUT_NF4),
            (f"!has(self.generation) || has(self.graders) || {SAMPLES_ANSWERS}", _GENERATION_NEEDS_GRADERS),
            (f"!has(self.graders) || {CAN_GENERATE}", _GRADERS_NEED_A_GENERATOR),
            ("!has(self.model.quantization) || has(self.lora)", _QUANTIZATION_NEEDS_LORA),
            ("self.runtime.precision != 'fp8' || !has(self.model.quantization)", _FP8_WITH_QUANTIZATION),
            (f"self.runtime.precision != 'fp8' || !({SAMPLES_ANSWERS} || {SCORES_FIRST})", _FP8_WITH_COMPARISONS),
            ("!(has(self.lora) && has(self.training.freeze))", _FREEZE_WITH_LORA),
            (
                "!has(self.resources.maxGpus) || !has(self.training.maxSteps) || self.training.maxSteps > 0",
                _RESIZE_NEEDS_STEPS,
            ),
            (
                "!has(self.output.publish) || size(self.output.publish) == 0"
                " || !has(self.training.maxSteps) || self.training.maxSteps != 0",
                _NOTHING_TO_PUBLISH,
            ),
            (
                "self.runtime.sampler != 'vllm' || !has(self.lora) || !has(self.lora.trainModules)",
                _VLLM_WITHOUT_MODULES,
            ),
        )
    )

    model: ModelSpec
    teacher: TeacherSpec | None = None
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
    registry_secret: Annotated[str | None, Edit.ALWAYS, Affects.NOTHING] = Field(
        default=None, pattern=f"^{OBJECT_NAME}$", max_length=253
    )
    """A Secret of the type kubernetes.io/dockerconfigjson, with the logins for the job's oci:// addresses. Only the
    prepare pod and the publish pods get it.
    """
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
        only_grades_them = bool(self.graders) and not self.training.takes_rewards
        return selects or only_grades_them or self.training.only_evaluates

    @property
    def holds_out_all_rows(self) -> bool:
        """Whether the whole dataset is evaluated, as in a job of no steps that names no held-out rows."""
        return self.training.only_evaluates and not (self.dataset.eval_uri or self.dataset.eval_fraction)

    @property
    def generates(self) -> bool:
        """Whether the model generates answers, to be graded or to be trained on."""
        return bool(self.graders) or self.training.samples_answers

    @property
    def selects_weights(self) -> bool:
        """Whether the number of trained weights depends on names that only the built model has."""
        lora = self.lora
        return bool(self.training.freeze or (lora and (lora.target_pattern or lora.train_modules)))

    def with_output(self, uri: str) -> Self:
        return self.model_copy(update={"output": self.output.model_copy(update={"uri": uri})})

    def with_template(self, text: str | None) -> Self:
        return self.model_copy(update={"model": self.model.with_template(text)})

    def resolved(self) -> Self:
        """Returns a copy with the defaults that depend on other fields filled in."""
        training = self.training.resolved(lora=self.lora is not None)
        generation = self.generation or (GenerationSpec() if self.generates else None)
        return self.model_copy(update={"training": training, "generation": generation})

    @model_validator(mode="after")
    def _can_train_in_fp8(self) -> Self:
        if self.runtime.precision == "fp8" and self.model.quantization:
            raise ValueError(_FP8_WITH_QUANTIZATION)
        if self.runtime.precision == "fp8" and (self.training.samples_answers or self.training.scoring_passes):
            raise ValueError(_FP8_WITH_COMPARISONS)
        return self

    @model_validator(mode="after")
    def _has_held_out_rows(self) -> Self:
        has_rows = self.dataset.eval_uri or self.dataset.eval_fraction or self.holds_out_all_rows
        if self.needs_held_out_rows and not has_rows:
            only_grades_them = self.graders and not self.training.takes_rewards
            raise ValueError(_NOTHING_TO_GRADE if only_grades_them else _NEEDS_HELD_OUT_ROWS)
        return self

    @model_validator(mode="after")
    def _can_sample(self) -> Self:
        if self.runtime.sampler == "vllm" and self.model.quantization:
            raise ValueError(_VLLM_WITHOUT_NF4)
        if self.runtime.sampler == "vllm" and self.lora and self.lora.train_modules:
            raise ValueError(_VLLM_WITHOUT_MODULES)
        if self.training.takes_rewards and not self.graders:
            raise ValueError(_SAMPLES_NEED_GRADERS)
        if self.training.samples_answers:
            if self.lora and self.lora.dropout:
                raise ValueError(_SAMPLES_WITH_DROPOUT)
        elif self.runtime.sampler == "vllm":
            raise ValueError(_VLLM_NEEDS_SAMPLES)
        elif any(columns.names_only_a_prompt for columns in self.dataset.all_columns):
            raise ValueError(_PROMPT_WITHOUT_ANSWER)
        return self

    @model_validator(mode="after")
    def _can_generate(self) -> Self:
        if self.generation and not self.generates:
            raise ValueError(_GENERATION_NEEDS_GRADERS)
        if self.graders and not self.training.can_generate:
            raise ValueError(_GRADERS_NEED_A_GENERATOR)
        return self

    @model_validator(mode="after")
    def _suits_the_objective(self) -> Self:
        if self.training.has_teacher != (self.teacher is not None):
            raise ValueError(_TEACHER_NEEDS_DISTILLATION if self.teacher else _NEEDS_TEACHER)
        if not self.training.reads_labels and any(columns.label for columns in self.dataset.all_columns):
            raise ValueError(_LABEL_NEEDS_CLASSIFICATION)
        if self.dataset.train_on != "answers" and not self.training.imitates_rows:
            raise ValueError(_TRAIN_ON_NEEDS_CHATS)
        return self

    @model_validator(mode="after")
    def _quantizes_only_what_is_frozen(self) -> Self:
        if self.model.quantization and self.lora is None:
            raise ValueError(_QUANTIZATION_NEEDS_LORA)
        return self

    @model_validator(mode="after")
    def _resizes_only_while_training(self) -> Self:
        if self.resources.max_gpus and self.training.only_evaluates:
            raise ValueError(_RESIZE_NEEDS_STEPS)
        return self

    @model_validator(mode="after")
    def _freezes_only_without_lora(self) -> Self:
        if self.training.freeze and self.lora:
            raise ValueError(_FREEZE_WITH_LORA)
        return self

    @model_validator(mode="after")
    def _has_a_model_to_publish(self) -> Self:
        if self.output.publish and self.training.only_evaluates:
            raise ValueError(_NOTHING_TO_PUBLISH)
        return self
