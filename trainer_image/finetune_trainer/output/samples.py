"""samples.jsonl: one line for each answer in the first few groups of every step."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal, cast

from pydantic import ValidationError
from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.printable import shortened
from finetune_trainer.output.answer_summary import message_text
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.growing_file import GrowingFile

SAMPLES_NAME = "samples.jsonl"
_SHOWN_STEPS = 8
_SHOWN_CHARACTERS = 1000
_LONGEST_LINE = 2**27


class SampleLine(ApiModel):
    format_version: Literal[1] = 1
    step: int
    file: str
    line: int
    """The line on which the prompt's row starts or, in a file without lines, the row's number."""
    prompt_ids: list[int]
    answer_ids: list[int]
    """The tokens that were sampled and trained, including the end token if the model wrote one."""
    prompt: str | list[dict[str, Any]]
    answer: str
    reward: float | None
    """The weighted sum over the graders. It is None if a grader failed on the answer, or if none applied to it."""
    advantage: float
    scores: dict[str, float | None]
    """Each grader's own result."""
    truncated: bool


class ShownAnswer(ApiModel):
    text: str
    reward: float | None


class ShownGroup(ApiModel):
    """The first group of a step, as the report shows it."""

    step: int
    prompt: str
    answers: list[ShownAnswer]
    """The answer with the highest reward and, unless all tie, the one with the lowest."""


def holds_samples(file: UPath) -> bool:
    """Whether a trainer wrote the file. Its last line may be unfinished."""
    try:
        return file.is_file() and all(SampleLine.model_validate_json(line) for line in _lines(file))
    except ValidationError:
        return False


class SamplesFile:
    """Keeps the lines of the steps up to the checkpoint that was resumed, then adds this attempt's."""

    def __init__(self, attempt: OutputAttempt, steps_done: int) -> None:
        self._path = attempt.output / SAMPLES_NAME
        if self._path.exists() and not holds_samples(self._path):
            attempt.back_up(SAMPLES_NAME)
        earlier = _lines(self._path) if self._path.exists() else ()
        kept = (line for line in earlier if SampleLine.model_validate_json(line).step <= steps_done)
        self._file = GrowingFile(attempt, SAMPLES_NAME, kept)

    def add(self, samples: Sequence[SampleLine]) -> None:
        self._file.add(b"".join(sample.model_dump_json().encode() + b"\n" for sample in samples))

    def upload(self) -> None:
        """Call it before each checkpoint, so that a resume finds the lines of all its steps."""
        self._file.upload()

    def close(self, last_step: int) -> list[ShownGroup]:
        """Returns the groups of a few steps, spread evenly from the first to the last."""
        steps = {1 + round(index * (last_step - 1) / (_SHOWN_STEPS - 1)) for index in range(_SHOWN_STEPS)}
        self._file.stream.seek(0)
        samples = map(SampleLine.model_validate_json, self._file.stream)
        shown = [_shown(list(of_step)) for step, of_step in groupby(samples, lambda own: own.step) if step in steps]
        self._file.close()
        return shown


def _lines(file: UPath) -> Iterator[bytes]:
    with file.open("rb") as raw:
        stream = io.BufferedReader(cast(io.RawIOBase, raw))  # The readline of a file on S3 takes no limit.
        for line in iter(lambda: stream.readline(_LONGEST_LINE), b""):
            # An attempt that was killed may have left half a line.
            if line.endswith(b"\n") or not b'{"formatVersion":1,"step":'.startswith(line[:26]):
                yield line


def _shown(of_step: list[SampleLine]) -> ShownGroup:
    first = of_step[0]
    group = [sample for sample in of_step if sample.prompt_ids == first.prompt_ids]
    ranked = sorted(group, key=lambda sample: (sample.reward is not None, sample.reward or 0), reverse=True)
    chosen = [ranked[0]] if ranked[0].reward == ranked[-1].reward else [ranked[0], ranked[-1]]
    prompt = first.prompt if isinstance(first.prompt, str) else message_text(first.prompt[-1])
    answers = [ShownAnswer(text=shortened(sample.answer, _SHOWN_CHARACTERS), reward=sample.reward) for sample in chosen]
    return ShownGroup(step=first.step, prompt=shortened(prompt, _SHOWN_CHARACTERS), answers=answers)
