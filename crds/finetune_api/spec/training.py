"""The settings that decide what the model learns."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, PlainSerializer, model_validator

from finetune_api.base import ApiModel, cel_rules
from finetune_api.spec.fields import Affects, Edit

DEFAULT_EPOCHS = 1
DEFAULT_BATCH_SIZE = 32
DEFAULT_WARMUP_RATIO = 0.03
DEFAULT_WINDOW = 4096
LONGEST_EXAMPLE = 16_777_216
DEFAULT_FULL_LEARNING_RATE = 2e-5
DEFAULT_LORA_LEARNING_RATE = 2e-4
POST_TRAINING_FULL_LEARNING_RATE = 1e-6
POST_TRAINING_LORA_LEARNING_RATE = 1e-5
DEFAULT_BETAS = {"dpo": 0.1, "simpo": 2.0, "orpo": 0.1}
PREFERENCE_OBJECTIVES = tuple(DEFAULT_BETAS)
OBJECTIVE_FAMILIES = dict.fromkeys(PREFERENCE_OBJECTIVES, "preference") | {"grpo": "reinforcement"}
ADVICE_FOR_PAIRS = "set spec.training.objective to dpo, simpo or orpo"
ADVICE_FOR_LABELS = "set spec.training.objective to classification"
SCORING_OBJECTIVES = ("classification", "reward")

# These are properties of `TrainingSpec` in CEL, for rules on the whole spec.
TAKES_REWARDS = "self.training.objective == 'grpo'"
SAMPLES_ANSWERS = f"({TAKES_REWARDS} || (has(self.training.distillation) && self.training.distillation.onPolicy))"
SCORES_FIRST = "self.training.objective == 'dpo'"
HAS_TEACHER = "self.training.objective == 'distillation'"
IMITATES_ROWS = f"(self.training.objective == 'causal-lm' || ({HAS_TEACHER} && !{SAMPLES_ANSWERS}))"
READS_LABELS = "self.training.objective == 'classification'"
CAN_GENERATE = f"!(self.training.objective in {['masked-lm', *SCORING_OBJECTIVES]})"
SAMPLING_OBJECTIVES = "the objective grpo or distillation.onPolicy"

_ONE_DURATION = "set epochs or maxSteps, not both"
_ONE_BATCH_SIZE = "set batchSize or tokensPerStep, not both"
_NEEDS_PAIRS = "preference needs the objective dpo, simpo or orpo"
_LOSS_NEEDS_DPO = "preference.loss applies only to the objective dpo"
_GAMMA_NEEDS_SIMPO = "preference.gamma applies only to the objective simpo"
_NEEDS_GRPO = "reinforcement needs the objective grpo"
_NEEDS_DISTILLATION = "training.distillation needs the objective distillation"
_COUNTS_PROMPTS = "a job cannot know a step's tokens before it samples; set batchSize, which counts prompts"
_EXPERT_DROPOUT = "PEFT has no dropout for adapters on experts; remove dropout or experts"
_ONE_TARGET = "set targetModules or targetPattern, not both"
_ONE_WARMUP = "set warmupRatio or warmupSteps, not both"
_DROPPING_NEEDS_LENGTH = "truncate: false has no effect without maxLength"
_MINIMUM_NEEDS_DECAY = "minLearningRateRatio has no effect with the schedule constant"

_ModuleName = Annotated[str, Field(min_length=1, max_length=256)]
_Pattern = Annotated[str, Field(min_length=1, max_length=1024)]
# Whole epochs are written as 2 and not as 2.0, because the keys of stored scores hash the number as text.
_Epochs = Annotated[float, PlainSerializer(lambda epochs: epochs if epochs % 1 else int(epochs))]

ObjectiveName = Literal[
    "causal-lm", "masked-lm", "dpo", "simpo", "orpo", "grpo", "distillation", "classification", "reward"
]
OBJECTIVE_TO_EVALUATE_PROMPTS: ObjectiveName = "grpo"
"""The objective with which a job of no steps grades a result on rows that need no answers. It needs no teacher."""


def objective_family(objective: str) -> str:
    """Returns the objective's family, which names both its module in the trainer and its section of `training`."""
    return OBJECTIVE_FAMILIES.get(objective, objective)


def objective_to_evaluate_pairs(trained_with: str | None) -> tuple[ObjectiveName, str | None]:
    """Returns the objective with which a job of no steps judges a result on pairs, and a note if that is another one.

    DPO compares a model with its start, and such a job would only compare the model with itself.
    """
    if trained_with in ("orpo", "simpo"):
        return "orpo" if trained_with == "orpo" else "simpo", None
    return (
        "simpo",
        "Pairs are compared by the mean log-probability of each answer, as in SimPO, with no reference model.",
    )


def objective_to_evaluate_head(outputs: int) -> ObjectiveName:
    """Returns the objective with which a job of no steps judges a model that gives each sequence that many scores."""
    return "reward" if outputs == 1 else "classification"


class LoraSpec(ApiModel):
    """Train low-rank adapters on linear layers, instead of all weights."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("!self.experts || self.dropout == 0.0", _EXPERT_DROPOUT),
            ("!(has(self.targetModules) && has(self.targetPattern))", _ONE_TARGET),
        )
    )

    rank: Annotated[int, Edit.NEVER, Affects.RESULT] = Field(default=16, ge=1, le=4096)
    """The rank of each adapter."""
    alpha: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=32, gt=0)
    """Adapters are scaled by alpha / rank."""
    target_modules: Annotated[list[_ModuleName] | None, Edit.NEVER, Affects.RESULT] = Field(
        default=None, min_length=1, max_length=1024
    )
    """The layers to adapt, each given by its full name or a suffix such as q_proj. By default, all linear layers except
    the head.
    """
    target_pattern: Annotated[_Pattern | None, Edit.NEVER, Affects.RESULT] = None
    """A regular expression that matches the whole name of each layer to adapt, instead of targetModules. It means what
    a string in PEFT's target_modules means.
    """
    train_modules: Annotated[list[_ModuleName] | None, Edit.NEVER, Affects.RESULT] = Field(
        default=None, min_length=1, max_length=256
    )
    """Modules to train in full beside the adapters, each given by the end of its name, such as embed_tokens. PEFT calls
    them modules_to_save.
    """
    dropout: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=0, ge=0, lt=1)
    """The dropout probability for each adapter's input."""
    experts: Annotated[bool, Edit.NEVER, Affects.RESULT] = False
    """Also adapt the fused experts of a mixture-of-experts model, which hold most of its weights."""

    @model_validator(mode="after")
    def _loadable_by_peft(self) -> Self:
        if self.experts and self.dropout:
            raise ValueError(_EXPERT_DROPOUT)
        if self.target_modules and self.target_pattern:
            raise ValueError(_ONE_TARGET)
        return self


class AdamSpec(ApiModel):
    """The settings of the AdamW optimizer. The defaults are those of torch and transformers."""

    beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay rate of the gradient's running mean."""
    beta2: float = Field(default=0.999, ge=0, lt=1)
    """The decay rate of the squared gradient's running mean."""
    epsilon: float = Field(default=1e-8, gt=0)
    """The term that is added to the denominator of each update."""


class PreferenceSpec(ApiModel):
    """The loss of the objectives dpo, simpo and orpo."""

    beta: float | None = Field(default=None, gt=0)
    """The beta of the loss. With dpo and simpo it scales the difference between the two answers, and with orpo it is
    the weight of the odds-ratio term. By default 0.1, or 2 with simpo.
    """
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """The variant of the DPO loss."""
    gamma: float = Field(default=1, ge=0)
    """SimPO's target reward margin."""
    nll_weight: float = Field(default=0, ge=0)
    """The weight of an additional loss term: the mean negative log-likelihood of the chosen answers' tokens in the
    step.
    """


class ReinforcementSpec(ApiModel):
    """The advantages and the loss of the objective grpo."""

    group_size: int = Field(default=8, ge=2, le=1024)
    """The number of answers that are sampled for each prompt."""
    scale_rewards: bool = True
    """Divide each advantage by the standard deviation of its group's rewards."""
    kl: float = Field(default=0, ge=0)
    """The weight of the KL penalty against the model that the run starts from. TRL calls it beta."""


class DistillationSpec(ApiModel):
    """The loss of the objective distillation."""

    beta: float | None = Field(default=None, ge=0, le=1)
    """Chooses the divergence. 0 is the forward KL(teacher || student), 1 is the reverse KL(student || teacher), and a
    value between them is the generalized Jensen-Shannon divergence. By default 0, or 1 with onPolicy.
    """
    temperature: float = Field(default=1, gt=0, le=100)
    """Both models' logits are divided by this. The loss is not multiplied by its square."""
    on_policy: bool = False
    """Train on one answer that the student samples for each prompt, instead of the rows' own answers."""


class TrainingSpec(ApiModel):
    """The objective, duration, batch size and optimizer. The result depends on these and not on the hardware."""

    model_config = ConfigDict(
        json_schema_extra=cel_rules(
            ("!(has(self.epochs) && has(self.maxSteps))", _ONE_DURATION),
            ("!(has(self.batchSize) && has(self.tokensPerStep))", _ONE_BATCH_SIZE),
            (f"!has(self.warmupSteps) || self.warmupRatio == {DEFAULT_WARMUP_RATIO}", _ONE_WARMUP),
            (
                "!has(self.minLearningRateRatio) || self.minLearningRateRatio == 0.0 || self.schedule != 'constant'",
                _MINIMUM_NEEDS_DECAY,
            ),
            ("self.truncate || has(self.maxLength)", _DROPPING_NEEDS_LENGTH),
            (f"!has(self.preference) || self.objective in {list(PREFERENCE_OBJECTIVES)}", _NEEDS_PAIRS),
            ("!has(self.preference) || self.preference.loss == 'sigmoid' || self.objective == 'dpo'", _LOSS_NEEDS_DPO),
            ("!has(self.preference) || self.preference.gamma == 1.0 || self.objective == 'simpo'", _GAMMA_NEEDS_SIMPO),
            ("!has(self.reinforcement) || self.objective == 'grpo'", _NEEDS_GRPO),
            ("!has(self.distillation) || self.objective == 'distillation'", _NEEDS_DISTILLATION),
            (f"!has(self.tokensPerStep) || !{SAMPLES_ANSWERS.replace('.training', '')}", _COUNTS_PROMPTS),
        )
    )

    objective: Annotated[ObjectiveName, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = "causal-lm"
    """causal-lm predicts the next token; masked-lm predicts masked tokens, for encoders such as ESM. dpo, simpo and
    orpo train on pairs of a chosen and a rejected answer. grpo samples answers to prompts, and trains on the rewards
    that graders give them. distillation imitates the next-token distributions of spec.teacher. classification predicts
    a row's label, and reward gives a higher score to a pair's chosen answer.
    """
    preference: Annotated[PreferenceSpec | None, Edit.NEVER, Affects.RESULT] = None
    reinforcement: Annotated[ReinforcementSpec | None, Edit.NEVER, Affects.RESULT] = None
    distillation: Annotated[DistillationSpec | None, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = None
    epochs: Annotated[_Epochs | None, Edit.NEVER, Affects.RESULT] = Field(default=None, gt=0, le=10_000)
    """Passes over the data, which may be a fraction such as 1.5. By default 1, unless maxSteps is set."""
    max_steps: Annotated[int | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=0, le=100_000_000)
    """The number of optimizer steps, instead of epochs. The data repeats as often as needed. With 0 the job only
    evaluates the model, and trains and exports nothing.
    """
    batch_size: Annotated[int | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=1, le=1_000_000)
    """The global batch size: examples in one step, over all ranks. If answers are sampled, it counts prompts. By
    default 32, unless tokensPerStep is set.
    """
    tokens_per_step: Annotated[int | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=1, le=1_000_000_000)
    """The global batch size in tokens, instead of batchSize. Each step takes as many whole examples as fit."""
    max_length: Annotated[int | None, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = Field(
        default=None, ge=2, le=LONGEST_EXAMPLE
    )
    """The maximum number of tokens in one example, or in a pair's prompt plus either answer. Longer examples are
    truncated on the right, and plain text is split. By default nothing is truncated, and plain text is split at 4096
    tokens, or at the model's context length if that is less.
    """
    truncate: Annotated[bool, Edit.NEVER, Affects.TOKENS] = True
    """Truncate an example that is longer than maxLength. false drops its row instead. Plain text is split either way.
    """
    learning_rate: Annotated[float | None, Edit.NEVER, Affects.RESULT] = Field(default=None, gt=0)
    """The peak learning rate. By default 2e-5, or 2e-4 with LoRA. With dpo, simpo, orpo and grpo the default is 1e-6,
    or 1e-5 with LoRA.
    """
    schedule: Annotated[Literal["cosine", "linear", "constant"], Edit.NEVER, Affects.RESULT] = "cosine"
    """The learning-rate schedule after warm-up."""
    warmup_ratio: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=DEFAULT_WARMUP_RATIO, ge=0, le=1)
    """The fraction of steps used for linear warm-up. With w warm-up steps, step k uses k / (w + 1) of the peak learning
    rate.
    """
    warmup_steps: Annotated[int | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=0, le=100_000_000)
    """The number of warm-up steps, instead of warmupRatio. As in transformers, step k uses (k - 1) / warmupSteps of the
    peak learning rate.
    """
    min_learning_rate_ratio: Annotated[float | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=0, le=1)
    """The fraction of the peak learning rate to which the cosine or linear schedule decays. By default 0."""
    adam: Annotated[AdamSpec | None, Edit.NEVER, Affects.RESULT] = None
    freeze: Annotated[list[_Pattern] | None, Edit.NEVER, Affects.RESULT] = Field(
        default=None, min_length=1, max_length=256
    )
    """Regular expressions for the parameters that are not trained. Each must match a parameter's whole name. It
    cannot be combined with spec.lora.
    """
    weight_decay: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=0, ge=0)
    """AdamW's weight decay, which applies to parameters of two or more dimensions."""
    max_grad_norm: Annotated[float, Edit.NEVER, Affects.RESULT] = Field(default=1.0, ge=0)
    """The global norm to which gradients are clipped. 0 turns clipping off."""
    shuffle: Annotated[bool, Edit.NEVER, Affects.RESULT] = True
    """Shuffle the examples in each epoch. false keeps the order of the files."""
    seed: Annotated[int, Edit.NEVER, Affects.TOKENS | Affects.RESULT] = Field(default=0, ge=0, le=2**32 - 1)
    """The random seed for the order of examples, the choice of held-out rows, LoRA's initial values, dropout and
    sampled answers.
    """
    early_stopping_patience: Annotated[int | None, Edit.NEVER, Affects.RESULT] = Field(default=None, ge=1)
    """End the run after this many consecutive evaluations without a better held-out loss or, with graders, score."""

    @model_validator(mode="after")
    def _no_contradiction(self) -> Self:
        if self.epochs is not None and self.max_steps is not None:
            raise ValueError(_ONE_DURATION)
        if self.batch_size is not None and self.tokens_per_step is not None:
            raise ValueError(_ONE_BATCH_SIZE)
        if self.warmup_steps is not None and self.warmup_ratio != DEFAULT_WARMUP_RATIO:
            raise ValueError(_ONE_WARMUP)
        if self.samples_answers and self.tokens_per_step is not None:
            raise ValueError(_COUNTS_PROMPTS)
        return self

    @model_validator(mode="after")
    def _no_setting_without_effect(self) -> Self:
        if self.min_learning_rate_ratio and self.schedule == "constant":
            raise ValueError(_MINIMUM_NEEDS_DECAY)
        if not self.truncate and self.max_length is None:
            raise ValueError(_DROPPING_NEEDS_LENGTH)
        if self.reinforcement is not None and self.objective != "grpo":
            raise ValueError(_NEEDS_GRPO)
        if self.distillation is not None and not self.has_teacher:
            raise ValueError(_NEEDS_DISTILLATION)
        if self.preference is None:
            return self
        if self.objective not in PREFERENCE_OBJECTIVES:
            raise ValueError(_NEEDS_PAIRS)
        if self.preference.loss != PreferenceSpec().loss and self.objective != "dpo":
            raise ValueError(_LOSS_NEEDS_DPO)
        if self.preference.gamma != PreferenceSpec().gamma and self.objective != "simpo":
            raise ValueError(_GAMMA_NEEDS_SIMPO)
        return self

    @property
    def only_evaluates(self) -> bool:
        return self.max_steps == 0

    @property
    def trains_on_pairs(self) -> bool:
        return self.objective in (*PREFERENCE_OBJECTIVES, "reward")

    @property
    def scores_sequences(self) -> bool:
        """Whether the model's head gives scores for a whole sequence, and not logits for each token."""
        return self.objective in SCORING_OBJECTIVES

    @property
    def can_generate(self) -> bool:
        return self.objective != "masked-lm" and not self.scores_sequences

    @property
    def reads_labels(self) -> bool:
        return self.objective == "classification"

    @property
    def has_teacher(self) -> bool:
        return self.objective == "distillation"

    @property
    def takes_rewards(self) -> bool:
        """Whether the graders score the answers that are sampled for training."""
        return self.objective == "grpo"

    @property
    def samples_answers(self) -> bool:
        """Whether the rows are prompts, and each step trains on answers that the model has just generated."""
        return self.takes_rewards or bool(self.distillation and self.distillation.on_policy)

    @property
    def imitates_rows(self) -> bool:
        """Whether the loss is over the next tokens of the rows themselves, so that any of them can be trained."""
        return self.objective == "causal-lm" or (self.has_teacher and not self.samples_answers)

    @property
    def answers_per_prompt(self) -> int:
        """The number of answers that a step samples for each of its prompts, or 0 if the job samples none."""
        if self.only_evaluates or not self.samples_answers:
            return 0
        return (self.reinforcement or ReinforcementSpec()).group_size if self.takes_rewards else 1

    @property
    def keeps_reference(self) -> bool:
        """Whether each step also scores its answers with the starting weights, of which the trainer keeps a copy."""
        return bool(self.reinforcement and self.reinforcement.kl) and not self.only_evaluates

    @property
    def scoring_passes(self) -> int:
        """The number of forward passes over the examples before step 1.

        It is stated here because the planner cannot import the trainer.
        """
        return 1 if self.objective == "dpo" else 0

    def window(self, context_length: int | None) -> int:
        """Returns the length at which plain text is split, and for which a job is sized before its data is read."""
        return self.max_length or min(DEFAULT_WINDOW, context_length or DEFAULT_WINDOW)

    def resolved(self, *, lora: bool) -> Self:
        """Returns a copy with the defaults that the schema cannot hold, because they depend on other fields."""
        given = {name: value for name, value in self if value is not None}
        defaults: dict[str, float] = {
            "learning_rate": DEFAULT_LORA_LEARNING_RATE if lora else DEFAULT_FULL_LEARNING_RATE,
        }
        if self.max_steps is None:
            defaults["epochs"] = DEFAULT_EPOCHS
        if self.tokens_per_step is None:
            defaults["batch_size"] = DEFAULT_BATCH_SIZE
        if self.has_teacher:
            distillation = self.distillation or DistillationSpec()
            if distillation.beta is None:
                distillation = distillation.model_copy(update={"beta": float(distillation.on_policy)})
            return self.model_copy(update=defaults | given | {"distillation": distillation})
        if not (self.objective in PREFERENCE_OBJECTIVES or self.takes_rewards):
            return self.model_copy(update=defaults | given)
        defaults["learning_rate"] = POST_TRAINING_LORA_LEARNING_RATE if lora else POST_TRAINING_FULL_LEARNING_RATE
        if self.takes_rewards:
            return self.model_copy(update={**defaults, "reinforcement": ReinforcementSpec(), **given})
        preference = self.preference or PreferenceSpec()
        preference = preference.model_copy(update={"beta": preference.beta or DEFAULT_BETAS[self.objective]})
        return self.model_copy(update=defaults | given | {"preference": preference})
