"""The parts of a job's spec and facts that sizing depends on."""

from dataclasses import dataclass

from finetune_api.facts import DataFacts, Facts, ImageFacts, ModelFacts, NamedModelFacts, OutputFacts, RewardModelFacts
from finetune_api.spec.grading import GenerationSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LONGEST_EXAMPLE
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.workload import Generation, without_language_head

_ASSUMED_HELD_OUT_ROWS = 1000
_ASSUMED_PROMPT_LENGTH = 1024


@dataclass(frozen=True)
class SizingRequest:
    spec: FineTuneJobSpec
    model: ModelFacts
    batch: Batch
    out_of_memory: int
    """How many earlier attempts ran out of memory."""
    data: DataFacts | None = None
    output: OutputFacts | None = None
    vllm_obstacle: str | None = None
    """Why vLLM cannot run on the nodes in question, even if it fits their GPUs."""
    teacher: ModelFacts | None = None
    reward_models: RewardModelFacts | None = None

    @property
    def longest(self) -> int:
        """Tokens in the longest example."""
        return self.batch.longest

    @property
    def images(self) -> ImageFacts | None:
        return self.data.images if self.data else None

    @property
    def held_out_examples(self) -> int:
        return self.data.eval_examples if self.data else _ASSUMED_HELD_OUT_ROWS

    @property
    def generation(self) -> Generation | None:
        """What the job generates. Until the data is read, a prompt is assumed to fill a whole example."""
        settings, data = self.spec.resolved().generation, self.data
        if settings is None:
            return None
        size, new_tokens = self.spec.training.answers_per_prompt, settings.max_new_tokens
        longest_example = self.longest // self.batch.sequences_per_example
        assumed = min(_ASSUMED_PROMPT_LENGTH, longest_example - 1) if size else longest_example
        longest_prompt = (data and data.longest_prompt) or max(1, assumed)
        if not size:
            return Generation((data and data.graded_rows) or max(1, self.held_out_examples), longest_prompt, new_tokens)
        holds_out_rows = self.spec.dataset.eval_uri or self.spec.dataset.eval_fraction or self.spec.holds_out_all_rows
        held_out = self.held_out_examples if holds_out_rows else 0
        if not held_out:  # maxLength limits only the answers that are trained.
            new_tokens = min(new_tokens, self.longest)
        return Generation(held_out, longest_prompt, new_tokens, self.batch.examples // size, size)

    @classmethod
    def of(cls, spec: FineTuneJobSpec, facts: NamedModelFacts | ModelFacts, out_of_memory: int = 0) -> "SizingRequest":
        """Builds the request.

        Without facts about the data, every example is assumed to be maxLength or the default window.
        """
        models = facts if isinstance(facts, NamedModelFacts) else NamedModelFacts(model=facts)
        model = without_language_head(models.model) if spec.training.scores_sequences else models.model
        training = spec.training.resolved(lora=spec.lora is not None)
        data = facts.data if isinstance(facts, Facts) else None
        sequences = 2 if spec.training.trains_on_pairs else 1
        if data:
            longest = max(1, data.longest)
            # A job of no steps may have only held-out examples, whose tokens are not counted.
            mean_length = max(1, data.tokens // data.examples) if data.examples else data.median_length or longest
        else:
            longest = mean_length = training.window(model.context_length) * sequences
        most_tokens = training.tokens_per_step or (training.batch_size or 1) * longest
        examples = most_tokens // (mean_length if training.tokens_per_step else longest)
        if data:
            examples = min(examples, data.eval_examples if training.only_evaluates else data.examples)
        batch = Batch(max(1, examples), mean_length, longest, most_tokens, sequences)
        if training.answers_per_prompt:
            batch = _with_sampled_answers(batch, spec, model, knows_prompts=data is not None)
        output = facts.output if isinstance(facts, Facts) else None
        return cls(
            spec, model, batch, out_of_memory, data, output, teacher=models.teacher, reward_models=models.reward_models
        )


def _with_sampled_answers(prompts: Batch, spec: FineTuneJobSpec, model: ModelFacts, *, knows_prompts: bool) -> Batch:
    """Returns the batch in which each answer is an example. Any of them may run to the length limit."""
    training, new_tokens = spec.training, (spec.generation or GenerationSpec()).max_new_tokens
    lengths = (prompts.mean_length, prompts.longest) if knows_prompts else (_ASSUMED_PROMPT_LENGTH,) * 2
    limit = training.max_length or model.context_length or LONGEST_EXAMPLE
    mean_length, longest = (min(length + new_tokens, limit) for length in lengths)
    answers = prompts.examples * training.answers_per_prompt
    return Batch(answers, mean_length, longest, answers * longest, sequences_per_example=1)
