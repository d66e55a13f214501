"""Sets up what a job needs in order to generate: its samplers and, if it trains on them, its rollouts."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.progress import MAX_NOTE_LENGTH, MAX_NOTES, RuntimeReport
from finetune_api.reasons import Reason
from finetune_api.spec.training import LONGEST_EXAMPLE
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.signals import SharedSignals
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.tokenizer import declared_stop_ids
from finetune_trainer.generation.policy import PolicySampler, SamplerFailed
from finetune_trainer.generation.requests import Request, answer_seeds
from finetune_trainer.generation.text import AnswerText
from finetune_trainer.generation.training_model import BuiltinSampler
from finetune_trainer.generation.vllm.sampler import VllmSampler, VllmSettings
from finetune_trainer.generation.vllm.weights import WeightFiles
from finetune_trainer.grading.graders import Graders
from finetune_trainer.grading.reward_model_setup import reward_model_setups
from finetune_trainer.model.reference_weights import ReferenceWeights
from finetune_trainer.objectives.on_policy import OnPolicyObjective
from finetune_trainer.output.export.exporter import TrainedModel
from finetune_trainer.output.export.settings import patched_config
from finetune_trainer.packing.documents import Document
from finetune_trainer.rollouts.collector import Collector
from finetune_trainer.rollouts.comparison import SAMPLER_FIELD, Comparison
from finetune_trainer.rollouts.sampler_trial import TRIAL_TOKENS, try_sampler
from finetune_trainer.rollouts.samples import sampled_document
from finetune_trainer.rollouts.source import Rollouts
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


class Generation:
    """Every rank builds one, before a checkpoint is loaded. `stack` ends the processes that it starts."""

    def __init__(self, trainer: Trainer, channel: RankChannel, peers: Axis, stack: ExitStack) -> None:
        engine, prepared = trainer.engine, trainer.prepared
        self.spec = spec = trainer.spec_as_trained.resolved()
        self.signals = SharedSignals(channel)
        self.context = max(prepared.facts.model.context_length or LONGEST_EXAMPLE, spec.training.max_length or 0)
        if prepared.facts.teacher and spec.training.samples_answers:
            self.context = min(self.context, prepared.facts.teacher.context_length or LONGEST_EXAMPLE)
        self.max_length = min(spec.training.max_length or self.context, self.context)
        """The most tokens in a prompt and an answer that is sampled for the loss."""
        # Load the tokenizer now, because its files may be gone when the run ends.
        tokenizer = prepared.load_tokenizer(spec.model)
        self.text_of = AnswerText(tokenizer, is_chat=bool(prepared.stop_token_ids))
        # These are the tokens that the export's generation config will list.
        self._stop_ids = stop_ids = {*declared_stop_ids(prepared.config_dir), *prepared.stop_token_ids}
        if trainer.image_feed and spec.training.answers_per_prompt:
            # A forward pass would take an image token inside an answer for an image that is missing.
            stop_ids.add(engine.architecture.config.image_token_id)
        if prepared.teacher and prepared.facts.teacher and spec.training.samples_answers:
            # The student's head may have rows of padding for which the teacher has no embedding to read on with.
            teacher_rows = prepared.teacher.stored.vocabulary_size or prepared.facts.teacher.vocabulary_size
            stop_ids.update(range(teacher_rows, prepared.vocabulary_size or prepared.facts.model.vocabulary_size))
        self.builtin = BuiltinSampler(engine.build, engine.miniature, stop_ids, peers, self.signals)
        self._notes = list(self.builtin.notes)
        self._hf_model = engine.build.hf_model
        if spec.training.samples_answers and not spec.training.takes_rewards:
            trainer.sample_held_out = self._sampled_examples
        self._code_dir = prepared.code_dir
        device, threads = str(engine.device), torch.get_num_threads()
        self._reward_models = reward_model_setups(prepared.other_models, device, engine.precision, threads)
        self._loaded_graders: Graders | None = None
        grades_rollouts = spec.training.takes_rewards and not spec.training.only_evaluates
        if self._reward_models and (grades_rollouts or peers.is_rank_zero):
            stack.enter_context(self._keeping_graders_loaded())
        self.rollouts = None
        if spec.training.answers_per_prompt:
            self.rollouts = trainer.source = self._rollouts(trainer, channel, peers, stack)

    def graders(self) -> AbstractContextManager[Graders]:
        """Graders with a reward model stay open, and serve rollouts and evaluations with one copy of that model.

        They are closed before the export, which loads them again if it finds the held-out answers lost.
        """
        assert self.spec.graders is not None
        if self._loaded_graders:
            return nullcontext(self._loaded_graders)
        if self._reward_models:
            torch.cuda.empty_cache()  # Another process cannot use the memory that this one has cached.
        return Graders(self.spec.graders, self._code_dir, self._reward_models)

    @contextmanager
    def _keeping_graders_loaded(self) -> Iterator[None]:
        with self.graders() as graders:
            graders.load_models()
            self._loaded_graders = graders
            try:
                yield
            finally:
                self._loaded_graders = None

    def with_samplers(self, runtime: RuntimeReport) -> RuntimeReport:
        """Logs the notes on how answers are generated, and adds them to the report if it has room."""
        for note in self._notes:
            log.warning("%s", note)
        notes = runtime.notes + [note[:MAX_NOTE_LENGTH] for note in self._notes]
        sampler = self.rollouts.sampler.name if self.rollouts else None
        return runtime.model_copy(update={"notes": notes[:MAX_NOTES], "sampler": sampler})

    def _sampled_examples(self, prompts: list[Document], step: int) -> list[Document]:
        """Collective. Samples an answer to each prompt. Every evaluation uses the same random draws."""
        generation, seed = self.spec.generation, self.spec.training.seed
        assert generation is not None
        requests = [
            Request(own, min(generation.max_new_tokens, self.max_length - len(own)), answer_seeds(seed, 0, own, 1))
            for own in prompts
        ]
        answers = self.builtin.sample(requests, generation.temperature, step).answers
        return [
            sampled_document(prompt, answer, np.ones(len(answer.ids), bool), 1, self._hf_model)
            for prompt, (answer,) in zip(prompts, answers, strict=True)
        ]

    def _rollouts(self, trainer: Trainer, channel: RankChannel, peers: Axis, stack: ExitStack) -> Rollouts:
        engine, prepared, spec, feed = trainer.engine, trainer.prepared, self.spec, trainer.feed
        objective = engine.objective
        assert isinstance(objective, OnPolicyObjective)
        assert prepared.training_rows is not None
        comparison = Comparison(engine, objective.temperature)
        collector = Collector(
            spec=spec,
            rows=prepared.training_rows,
            max_length=self.max_length,
            total_steps=feed.total_steps,
            graders=stack.enter_context(self.graders()) if spec.training.takes_rewards else None,
            text_of=self.text_of,
            channel=channel,
            peers=peers,
            signals=self.signals,
        )
        return Rollouts(
            total_steps=feed.total_steps,
            prompts=feed.prompts,
            sampler=self._chosen_sampler(trainer, collector, comparison, stack),
            collector=collector,
            comparison=comparison,
            objective=objective,
            hf_model=engine.build.hf_model,
            reference=ReferenceWeights(engine.model) if spec.training.keeps_reference else None,
        )

    def _chosen_sampler(
        self, trainer: Trainer, collector: Collector, comparison: Comparison, stack: ExitStack
    ) -> PolicySampler:
        wanted = self.spec.runtime.sampler
        if wanted == "builtin":
            return self.builtin
        try:
            with ExitStack() as on_failure:
                sampler = self._start_vllm(trainer, collector)
                on_failure.callback(sampler.close)
                try_sampler(sampler, trainer.feed.prompts(1), collector.max_length, trainer.engine.build, comparison)
                stack.push(on_failure.pop_all())
        except SamplerFailed as failure:
            if wanted == "vllm":
                message = f"vLLM cannot sample for this job: {failure}. Set runtime.sampler to auto."
                raise JobError(Reason.SAMPLER_MISMATCH, message, SAMPLER_FIELD) from failure
            self._notes.insert(0, f"Sampling with the built-in sampler and not with vLLM: {failure}.")
            return self.builtin
        return sampler

    def _start_vllm(self, trainer: Trainer, collector: Collector) -> VllmSampler:
        """Raises SamplerFailed on all ranks if it is known in advance that vLLM cannot be used."""
        engine, prepared, spec, peers = trainer.engine, trainer.prepared, self.spec, collector.peers
        plan, executable = engine.build.settings.plan, shutil.which("vllm")
        assert plan.sampling is not None
        assert spec.generation is not None
        if plan.sampling.vllm_bytes is None:
            raise SamplerFailed(plan.sampling.why_no_vllm)
        if peers.any(executable is None) == [True] or executable is None:
            raise SamplerFailed("it is not installed, as there is no program vllm on the PATH")
        if spec.lora and prepared.new_token_ids:
            raise SamplerFailed("the adapter also trains embedding rows, which vLLM does not load")
        if spec.lora and spec.lora.train_modules:
            raise SamplerFailed("the adapter also trains whole modules, which vLLM does not load")
        longest = prepared.facts.data.longest + max(spec.generation.max_new_tokens, TRIAL_TOKENS)
        patch = trainer.config_patch
        settings = VllmSettings(
            executable=executable,
            model_dir=prepared.model_dir,
            runs_remote_code=prepared.facts.model.remote_code,
            lora_rank=spec.lora.rank if spec.lora else None,
            max_length=min(longest, collector.max_length),
            stop_ids=self._stop_ids,
            plan=plan,
            device=engine.device,
            config=patched_config((prepared.model_dir / CONFIG).read_bytes(), patch) if patch else None,
        )
        base = None if spec.lora else ModelFolder(UPath(prepared.model_dir), spec.model.trust_remote_code)
        weights = WeightFiles(TrainedModel(engine.model, engine.architecture, None), base, engine.precision)
        return VllmSampler(settings, weights, peers, self.signals)
