"""Scores completions with a job's graders. Each grader has one process, and all of them work at the same time."""

import itertools
import logging
import math
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from finetune_api.errors import JobError
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GRADERS_FIELD, Grader
from finetune_trainer.base.liveness import POLL_SECONDS
from finetune_trainer.grading.grades import Completion, Grade
from finetune_trainer.grading.process import GraderError, GraderProcess, MiscountedBatch, ProcessLost
from finetune_trainer.grading.reward_model_setup import RewardModelSetup

log = logging.getLogger(__name__)

ALLOWED_FAILURES = 0.05
"""The share of answers on which graders may fail before the job does."""
BATCH_SIZE = 32
"""The completions in one call of a grader. The answers to one row stay together, even if they are more."""
_LEAST_START_SECONDS = 60
_MODEL_START_SECONDS = 1800
_SLOW_FAILURE_SECONDS = 5
_FAILURES_TO_SEE_A_PATTERN = 10
_MAX_ERROR_LENGTH = 500
_LOGGED_FAILURES = 5

_Result = float | None | GraderError
_Batch = list[int]


class Graders:
    """A context manager that may stay open for a whole run. A grader's process starts when it is first needed."""

    def __init__(
        self, graders: Sequence[Grader], code_dir: Path | None, models: Mapping[str, RewardModelSetup] | None = None
    ) -> None:
        """`models` has the setup of each grader's model, by its address."""
        self._graders, self._code_dir, self._models = graders, code_dir, models or {}
        self.names = _unique_names(graders)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Graders run in a copy of the code, so that a file which they write does not change the job's own copy.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-graders-")))
            if self._code_dir:
                shutil.copytree(self._code_dir, folder, dirs_exist_ok=True)
            cancelled = threading.Event()
            named = zip(self._graders, self.names, strict=True)
            self._runners = [
                _Runner(grader, name, folder, cancelled, self._models[grader.model] if grader.model else None)
                for grader, name in named
            ]
            for runner in self._runners:
                stack.callback(runner.stop)
            self._threads = stack.enter_context(ThreadPoolExecutor(len(self._runners), "grader"))
            stack.callback(cancelled.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def load_models(self) -> None:
        """Loads the reward models now, before the rank's allocator has taken the device's free memory."""
        for loading in [self._threads.submit(runner.start) for runner in self._runners if runner.model]:
            loading.result()

    def grade(
        self,
        completions: Sequence[Completion],
        *,
        step: int,
        total_steps: int,
        while_waiting: Callable[[], None] = lambda: None,
    ) -> list[Grade]:
        """Returns a grade for each completion. Pass them to `check_failures`, since only a failed import raises.

        If `while_waiting` raises, the graders work on until this context manager is left.
        """
        running = [self._threads.submit(runner.grade, completions, step, total_steps) for runner in self._runners]
        while wait(running, POLL_SECONDS).not_done:
            while_waiting()
        results = [future.result() for future in running]
        return [self._combine(of_one_answer) for of_one_answer in zip(*results, strict=True)]

    def _combine(self, results: Sequence[_Result]) -> Grade:
        named = dict(zip(self.names, results, strict=True))
        scores = {name: None if isinstance(result, GraderError) else result for name, result in named.items()}
        errors = [f"{name}: {_one_line(result)}" for name, result in named.items() if isinstance(result, GraderError)]
        weighted = zip(self._graders, scores.values(), strict=True)
        terms = [grader.weight * score for grader, score in weighted if score is not None]
        if not math.isfinite(sum(terms)):
            errors.append("the weighted sum of the scores is not finite")
        return Grade(score=sum(terms) if terms and not errors else None, scores=scores, error="; ".join(errors) or None)


def check_failures(completions: Sequence[Completion], grades: Sequence[Grade]) -> None:
    """Logs the answers on which a grader failed, and fails the job if they are too many."""
    pairs = zip(completions, grades, strict=True)
    failures = [printable(f"{completion.row.place}: {grade.error}") for completion, grade in pairs if grade.error]
    for failure in failures[:_LOGGED_FAILURES]:
        log.warning("A grader failed on the answer to %s", failure)
    summary = f"graders failed on {len(failures)} of {len(grades)} answers"
    if len(failures) > _allowed_failures(len(grades)) or len(failures) == len(grades) > 0:
        message = f"{summary}, and {ALLOWED_FAILURES:.0%} may fail. The first is {failures[0][:600]}"
        raise JobError(Reason.GRADER_FAILED, message, GRADERS_FIELD)
    if failures:
        log.warning("The %s. Those have no score, and are left out of the mean", summary)
    if unscored := sum(grade.score is None and not grade.error for grade in grades):
        log.warning("No grader applied to %d of %d answers: each returned None or NaN", unscored, len(grades))


def _allowed_failures(answers: int) -> float:
    """At least one failure is allowed, so that a single odd row does not end a small job."""
    return max(1, ALLOWED_FAILURES * answers)


@dataclass
class _SlowFailures:
    """Counts the answers on which a grader hung, died or took long to fail, while the job's GPUs wait for it."""

    allowed: float
    total: int = 0
    in_a_row: int = 0
    latest: GraderError | None = None

    def count(self, error: GraderError, seconds: float) -> None:
        if isinstance(error, ProcessLost) or seconds > _SLOW_FAILURE_SECONDS:
            self.total, self.in_a_row, self.latest = self.total + 1, self.in_a_row + 1, error

    def are_hopeless(self, graded: int) -> bool:
        """Whether the job is certain or very likely to fail, so that grading more answers would only waste time."""
        is_frequent = self.total >= _FAILURES_TO_SEE_A_PATTERN and self.total > 2 * ALLOWED_FAILURES * graded
        return self.total > self.allowed or is_frequent or self.in_a_row >= _FAILURES_TO_SEE_A_PATTERN


class _Runner:
    """Calls one grader, and replaces its process whenever that is lost."""

    def __init__(
        self, grader: Grader, name: str, code_dir: Path, cancelled: threading.Event, model: RewardModelSetup | None
    ) -> None:
        self._grader, self._name, self.model = grader, name, model
        self._code_dir, self._cancelled = code_dir, cancelled
        self._process: GraderProcess | None = None

    def grade(self, completions: Sequence[Completion], step: int, total_steps: int) -> list[_Result]:
        columns = list(dict.fromkeys(name for completion in completions for name in completion.row.columns))
        results: dict[int, _Result] = {}
        slow = _SlowFailures(_allowed_failures(len(completions)))

        def call(batch: _Batch) -> GraderError | None:
            request = self._request([completions[index] for index in batch], columns)
            started = time.monotonic()
            try:
                results.update(zip(batch, self._ask(request | {"step": step, "totalSteps": total_steps}), strict=True))
            except GraderError as error:
                if len(batch) == 1:
                    results[batch[0]] = error
                    slow.count(error, time.monotonic() - started)
                return error
            slow.in_a_row = 0
            return None

        for batch in _batches(completions):
            if slow.are_hopeless(len(results)):
                break
            if (batch_error := call(batch)) is None or len(batch) == 1:
                continue
            singles = _rows_in_turn(completions, batch)
            errors = [call([index]) for index in singles if not slow.are_hopeless(len(results))]
            if any(errors):
                continue
            if isinstance(batch_error, MiscountedBatch):
                results.update(dict.fromkeys(batch, batch_error))  # No row is to blame, so the function is wrong.
            else:
                problem = f"Grader {self._name} failed on {len(batch)} answers together, but on none of them alone"
                log.warning("%s: %s", problem, _one_line(batch_error))
        skipped = GraderError(f"it was not called, because it failed on {slow.total} other answers: {slow.latest}")
        return [results.get(index, skipped) for index in range(len(completions))]

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def _request(self, batch: list[Completion], columns: list[str]) -> dict[str, Any]:
        if self.model:
            return {"pairs": [(each.row.prompt, each.text) for each in batch]}
        if self._grader.builtin:
            return {"pairs": [("" if each.ends_in_reasoning else each.text, each.row.expected) for each in batch]}
        keywords: dict[str, Any] = {"expected": [completion.row.expected for completion in batch]}
        keywords |= {name: [completion.row.columns.get(name) for completion in batch] for name in columns}
        keywords["prompts"] = [completion.row.prompt for completion in batch]
        keywords["completions"] = [
            each.text if isinstance(each.row.prompt, str) else [{"role": "assistant", "content": each.text}]
            for each in batch
        ]
        keywords["completion_ids"] = [completion.ids for completion in batch]
        return {"keywords": keywords}

    def _ask(self, request: dict[str, Any]) -> list[float | None]:
        if self._cancelled.is_set():
            raise CancelledError
        process = self._process or self.start()
        try:
            return process.ask(request, self._grader.timeout_seconds)
        except ProcessLost:
            self.stop()
            raise

    def start(self) -> GraderProcess:
        model = self.model
        self._process = GraderProcess(self._code_dir, self._cancelled, runs_model=model is not None)
        seconds = max(self._grader.timeout_seconds, _MODEL_START_SECONDS if model else _LEAST_START_SECONDS)
        try:
            self._process.ask({"grader": self._grader.to_wire(), "model": model and model.to_wire()}, seconds)
        except GraderError as error:
            self.stop()
            name = self._grader.function or self._grader.model or self._name
            message = f"{name} cannot be loaded: {_one_line(error)}"
            raise JobError(Reason.GRADER_FAILED, message, GRADERS_FIELD) from error
        if model:
            model.model.ensure_unchanged()
        return self._process


def _batches(completions: Sequence[Completion]) -> Iterator[_Batch]:
    batch: _Batch = []
    for group in _groups(completions, range(len(completions))):
        if batch and len(batch) + len(group) > BATCH_SIZE:
            yield batch
            batch = []
        batch += group
    if batch:
        yield batch


def _groups(completions: Sequence[Completion], indexes: Sequence[int]) -> list[list[int]]:
    """Splits the indexes into runs of answers to the same row."""
    return [list(group) for _, group in itertools.groupby(indexes, lambda index: completions[index].row)]


def _rows_in_turn(completions: Sequence[Completion], batch: _Batch) -> list[int]:
    """Takes one answer of each row in turn, so that one bad row does not look like a grader that always hangs."""
    turns = itertools.zip_longest(*_groups(completions, batch))
    return [index for turn in turns for index in turn if index is not None]


def _unique_names(graders: Sequence[Grader]) -> list[str]:
    """Numbers the names that repeat. Case and punctuation do not count, since a metric's name leaves them out."""
    names: dict[str, str] = {}
    for grader in graders:
        name, number = grader.name, 1
        while (key := re.sub(r"[\W_]", "", name).lower()) in names:
            number += 1
            name = f"{grader.name}-{number}"
        names[key] = name
    return list(names.values())


def _one_line(error: GraderError) -> str:
    return printable(" ".join(str(error).split())[:_MAX_ERROR_LENGTH])
