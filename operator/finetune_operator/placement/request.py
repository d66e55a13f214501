"""The parts of a job's spec and facts that sizing depends on."""

from dataclasses import dataclass

from finetune_api.facts import DataFacts, Facts, ImageFacts, ModelFacts, OutputFacts
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.workload import Generation

_ASSUMED_HELD_OUT_ROWS = 1000


@dataclass(frozen=True)
class SizingRequest:
    spec: FineTuneJobSpec
    model: ModelFacts
    batch: Batch
    out_of_memory: int
    """How many earlier attempts ran out of memory."""
    data: DataFacts | None = None
    output: OutputFacts | None = None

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
        """What the graders need generated. Until the data is read, a prompt is assumed to fill a whole example."""
        settings, data = self.spec.resolved().generation, self.data
        if settings is None:
            return None
        prompts = (data and data.graded_rows) or max(1, self.held_out_examples)
        longest_prompt = (data and data.longest_prompt) or max(1, self.longest // self.batch.sequences_per_example)
        return Generation(prompts, longest_prompt, settings.max_new_tokens)

    @classmethod
    def of(cls, spec: FineTuneJobSpec, facts: Facts | ModelFacts, out_of_memory: int = 0) -> "SizingRequest":
        """Builds the request.

        Without facts about the data, every example is assumed to be maxLength or the default window.
        """
        model = facts.model if isinstance(facts, Facts) else facts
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
        return cls(spec, model, batch, out_of_memory, data, facts.output if isinstance(facts, Facts) else None)
