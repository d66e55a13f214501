"""What a step reports about its sampled answers."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from finetune_api.metrics import ANSWER_LENGTH, ENTROPY, REWARD, TIED_GROUPS, TRUNCATED_SAMPLES
from finetune_trainer.grading.grades import grader_means
from finetune_trainer.output.samples import SampleLine
from finetune_trainer.rollouts.samples import Group


def sample_metrics(groups: Sequence[Group], *, are_graded: bool) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    rewards = [sample.grade.score for sample in samples if sample.grade.score is not None]
    of_answers = {
        ANSWER_LENGTH: fmean(len(sample.answer.ids) for sample in samples),
        TRUNCATED_SAMPLES: fmean(not sample.answer.is_complete for sample in samples),
        # The tokens were drawn from the distribution itself, so their mean surprise is an unbiased estimate.
        ENTROPY: -fmean(logprob for sample in samples for logprob in sample.answer.logprobs),
    }
    if not are_graded:
        return of_answers
    return {
        **({REWARD: fmean(rewards)} if rewards else {}),
        **grader_means([sample.grade.scores for sample in samples]),
        **of_answers,
        TIED_GROUPS: fmean(group.is_tied for group in groups),
        "graderFailures": sum(sample.grade.error is not None for sample in samples),
    }


def sample_lines(group: Group, advantages: Sequence[float], step: int) -> Iterator[SampleLine]:
    for sample, advantage in zip(group.samples, advantages, strict=True):
        yield SampleLine(
            step=step,
            file=group.row.file,
            line=group.row.line,
            prompt_ids=group.row.prompt_ids,
            answer_ids=sample.answer.ids,
            prompt=group.row.prompt,
            answer=sample.text,
            reward=sample.grade.score,
            advantage=advantage,
            scores=sample.grade.scores,
            truncated=not sample.answer.is_complete,
        )
