"""Sets a job up on one rank, and connects its batch source to its engine."""

from collections.abc import Callable
from dataclasses import replace

from finetune_api.assignment import Assignment
from finetune_api.plan import Plan
from finetune_api.spec.grading import GenerationSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LoraSpec
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import Mesh, join_ranks
from finetune_trainer.checks.startup import TrainingSetup
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.prepared import LAST_LENIENT_RULES, Prepared
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.kernels.attention.segmentwise import avoid_cudnn
from finetune_trainer.kernels.cpu.onednn import onednn_is_faster, use_onednn
from finetune_trainer.model.adaptation import find_adaptation
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.config_check import check_config_overrides
from finetune_trainer.model.dropout import switch_off_dropout
from finetune_trainer.model.heads.padding import choose_pad_token
from finetune_trainer.model.ties import config_ties_embeddings
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.objectives.on_policy import COMPARED_TOKENS, GAP_SUM
from finetune_trainer.packing.batch_source import BatchSource
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.image_feed import ImageFeed
from finetune_trainer.rollouts.comparison import collate
from finetune_trainer.training.engine import Engine, Evaluation, StartingWeights, StepResult
from finetune_trainer.training.feed import Feed
from finetune_trainer.training.teacher import with_teacher

_OF_OWN_SAMPLES = (GAP_SUM, COMPARED_TOKENS, "tokenAccuracy", "exactMatch")
_LOST_HEAD = (
    "When this run began, adding tokens replaced the model's head with its embedding. It resumes with that model, so "
    "its loaded weights are unchecked. To keep the head, start again in a new output."
)


class Trainer:
    """One rank's batch source and engine. Every rank builds one and makes the same calls."""

    def __init__(self, assignment: Assignment, prepared: Prepared) -> None:
        spec = assignment.spec
        objective_class = find_objective(spec.training)
        head = objective_class.head
        lora, earlier, frozen, _ = find_adaptation(
            spec,
            head,
            prepared.config_dir,
            has_adapter=bool(prepared.adapter),
            token_rules=prepared.token_rules,
            has_images=bool(prepared.train.images),
            adds_tokens=prepared.vocabulary_size is not None,
        )
        if earlier and lora:
            earlier_ids = earlier.token_ids(prepared.facts.model.vocabulary_size)
            prepared = replace(prepared, new_token_ids=sorted({*prepared.new_token_ids, *earlier_ids}))
        self.spec_as_trained = spec.model_copy(update={"lora": lora})
        """The spec with `lora` resolved: the adapted layers, and the rank and alpha of an adapter that is continued."""
        self.prepared = prepared
        self.earlier_adapter = earlier

        plan, mesh = _set_up_device(assignment)
        trusts_code = spec.model.trust_remote_code
        classifier = _classifier(prepared, spec) if head.scores_sequences else None
        if prepared.facts.model.remote_code:  # Preparation has checked any other model.
            check_config_overrides(prepared.config_dir, head, spec.model)
        self.config_patch = prepared.config_patch(spec.model)
        architecture = find_architecture(
            prepared.model_dir,
            head,
            trust_remote_code=trusts_code,
            classifier=classifier,
            config_patch=self.config_patch,
        )
        config = architecture.config
        if not objective_class.allows_dropout:
            switch_off_dropout(config)
        training, generation = spec.training.resolved(lora=lora is not None), spec.generation or GenerationSpec()
        objective = objective_class(training, config, prepared.tokenizer_dir, generation.temperature)
        self.image_family = self.image_feed = None
        if prepared.train.images:
            processor = ImageProcessor(prepared.train.images.processor_dir)
            self.image_family = processor.family
            self.image_feed = ImageFeed(processor, config.image_token_id, DTYPES[plan.base_precision])

        self.feed = Feed(prepared.train, prepared.eval, objective, self.image_feed)
        """The stored examples, which scoring passes go over."""
        self.source: BatchSource = self.feed
        """Where steps get their batches. `Generation` replaces it in a job that samples its answers."""
        setup = TrainingSetup(
            spec=self.spec_as_trained,
            plan=plan,
            mesh=mesh,
            facts=prepared.facts,
            architecture=architecture,
            objective=objective,
            new_token_ids=prepared.new_token_ids,
            has_shared_prefixes=self.feed.has_shared_prefixes(is_split=mesh.context.size > 1),
            images=self.image_family,
            frozen=frozen,
        )
        has_lost_head = _has_lost_its_head(prepared, config)
        asked = None if spec.training.only_evaluates else spec.lora  # An evaluation asks for no rank.
        notes = ([_LOST_HEAD] if has_lost_head else []) + _adapter_notes(asked, lora)
        if prepared.teacher:
            setup, teacher_notes = with_teacher(setup, prepared.teacher)
            notes += teacher_notes
        start = StartingWeights(prepared.model_dir, prepared.vocabulary_size, earlier, has_lost_head, notes)
        self.engine = Engine(setup, start, self.source.total_steps)
        self.sample_held_out: Callable[[list[Document], int], list[Document]] | None = None
        """Samples answers to held-out prompts at a step. `Generation` sets it if they have a loss without rewards."""

    def step(self, step: int) -> StepResult:
        return self.engine.step(self.source.training_step(step, self.engine.collator), step)

    def evaluate(self, step: int) -> Evaluation:
        """Measures the loss on the held-out examples, or on answers that are sampled for the held-out prompts."""
        engine = self.engine
        if not engine.objective.encoder.stores_prompts:
            return engine.evaluate(self.feed.held_out(engine.collator), step)
        if self.sample_held_out is None:
            return Evaluation(None, {}, [])
        documents = self.sample_held_out(self.feed.held_out_prompts(), step)
        loss, metrics, *_ = engine.evaluate(collate(documents, engine.collator), step)
        # How well the model predicts its own samples says nothing about it.
        return Evaluation(loss, {name: own for name, own in metrics.items() if name not in _OF_OWN_SAMPLES}, [])


def _set_up_device(assignment: Assignment) -> tuple[Plan, Mesh]:
    plan = assignment.plan
    assert plan is not None
    if assignment.train_on_cpu:
        plan = plan.model_copy(update={"precision": "fp32"})
    mesh = join_ranks(plan, on_cpu=plan.vendor == "cpu" or assignment.train_on_cpu)
    if mesh.device.type != "cpu":
        avoid_cudnn()
    elif onednn_is_faster():
        use_onednn()
    return plan, mesh


def _classifier(prepared: Prepared, spec: FineTuneJobSpec) -> ClassifierConfig:
    pad_token_id = choose_pad_token(
        prepared.config_dir,
        prepared.tokenizer_dir,
        for_adapter=spec.lora is not None,
        trust_code=spec.model.trust_remote_code,
    )
    return replace(ClassifierConfig.of_job(prepared.labels), pad_token_id=pad_token_id)


def _adapter_notes(asked: LoraSpec | None, used: LoraSpec | None) -> list[str]:
    if asked and used and (used.rank, used.alpha) != (asked.rank, asked.alpha):
        return [f"The adapter keeps its own rank {used.rank} and alpha {used.alpha:g}."]
    return []


def _has_lost_its_head(prepared: Prepared, config: object) -> bool:
    """Returns whether this run began under token rules in which resizing overwrote the head with the embedding.

    That affects a model whose config says tied although its files hold a separate head.
    """
    was_resized = prepared.vocabulary_size is not None and prepared.token_rules <= LAST_LENIENT_RULES
    return was_resized and config_ties_embeddings(config) and not prepared.facts.model.tied_embeddings
