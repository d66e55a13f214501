"""Chooses the held-out examples, so that none of them has a prompt that is also trained."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.data.dataset import EVAL_URI_FIELD, Dataset
from finetune_trainer.data.mixing import draw_groups
from finetune_trainer.data.trained_prompts import Hashes

Mask = NDArray[np.bool_]
_FEW_CHATS, _GREETING_FRACTION = 5, 0.05


@dataclass(frozen=True)
class Prompts:
    """The prompts that the rows answer. A chat has one for each answer, and each extends the one before."""

    hashes: Hashes
    counts: NDArray[np.int64]
    """The number of prompts in each row."""
    row_of: NDArray[np.int64]
    """The row of each example."""

    @classmethod
    def of(cls, hashes: Hashes, counts_by_example: NDArray[np.int16], digests: Hashes, training_examples: int) -> Self:
        """Builds the prompts from the store's arrays.

        If different training rows all have the same prompt, it cannot tell them apart, so the hashes of their tokens
        are used instead.
        """
        opens_row = counts_by_example > 0
        counts, row_of = counts_by_example[opens_row].astype(np.int64), np.cumsum(opens_row) - 1
        if (hashes == hashes[0]).all() and len(np.unique(digests[:training_examples])) > 1:
            return cls(digests[opens_row], np.ones_like(counts), row_of)
        return cls(hashes, counts, row_of)

    @property
    def last(self) -> Hashes:
        """Each row's own prompt, which is that of its last answer."""
        return self.hashes[np.cumsum(self.counts) - 1]

    @cached_property
    def keys(self) -> Hashes:
        """The earliest prompt that identifies each row. Rows with the same key go into the same split.

        Any prompt qualifies, except an opening that many different chats have in common, such as a greeting.
        """
        ends = np.cumsum(self.counts) - 1
        distinct, prompt = np.unique(self.hashes, return_inverse=True)
        report_alive()  # Each sort takes minutes for hundreds of millions of rows.
        # Duplicates of a chat, and rows that are prefixes of it, count as that one chat.
        _, first_rows = np.unique(self.last, return_index=True)
        is_chat = np.zeros(len(self.counts), bool)
        is_chat[first_rows] = ~np.isin(self.last[first_rows], np.delete(self.hashes, ends))
        chats_per_prompt = np.bincount(prompt[np.repeat(is_chat, self.counts)], minlength=len(distinct))
        report_alive()
        chats = int(is_chat.sum())
        is_distinctive = chats_per_prompt[prompt] <= min(max(_FEW_CHATS, _GREETING_FRACTION * chats), chats / 2)
        is_distinctive[ends] = True
        distinctive = np.flatnonzero(is_distinctive)
        return self.hashes[distinctive[np.searchsorted(distinctive, ends + 1 - self.counts)]]

    def groups(self) -> NDArray[np.int64]:
        """Returns each row's group number. Rows with one key form a group, numbered in order of first appearance."""
        _, first_row, group = np.unique(self.keys, return_index=True, return_inverse=True)
        report_alive()
        return np.argsort(np.argsort(first_row))[group].astype(np.int64)

    def answered(self, examples: Mask) -> Hashes:
        """Returns the distinct prompts of the rows that the selected examples belong to."""
        rows = np.zeros(len(self.counts), bool)
        rows[self.row_of[examples]] = True
        report_alive()
        return np.unique(self.hashes[np.repeat(rows, self.counts)])


@dataclass(frozen=True)
class HeldOutSplit:
    """The split into training and held-out examples. An example that is in neither mask is left out."""

    is_trained: Mask
    is_held_out: Mask
    warnings: list[str]


def split_held_out(prompts: Prompts, training_examples: int, dataset: Dataset, spec: FineTuneJobSpec) -> HeldOutSplit:
    """Splits the examples. The first `training_examples` come from the training sources, and the rest from evalUri."""
    is_trained = np.arange(len(prompts.row_of)) < training_examples
    is_held_out, warnings = ~is_trained, []
    fraction, seed = spec.dataset.eval_fraction, spec.training.seed
    if spec.holds_out_all_rows:
        is_held_out = is_trained
        if count := int(np.isin(prompts.keys, dataset.trained_before).sum()):
            problem = f"{count:,} of the {len(prompts.counts):,} rows have a prompt that this model was trained on"
            warnings.append(f"{problem}, so the result may overstate how well it does on new rows")
    elif fraction and dataset.is_lenient:
        rows = len(prompts.counts)
        is_held_out = draw_groups(prompts.row_of, rows, _held_out_count(fraction, rows), [seed])
    elif fraction:
        is_held_out = _draw(prompts, fraction, seed, dataset.trained_before)
        # A row that is only a greeting has its own group, but is trained by every chat that opens with that greeting.
        is_held_out &= ~_also_trained(prompts, ~is_held_out, dataset.trained_before)
        if not is_held_out.any():
            warnings.append("each prompt that could be held out is trained, by an earlier stage or in a longer chat")
    elif dataset.eval and not dataset.is_lenient:
        is_known = _also_trained(prompts, is_trained, dataset.trained_before)
        if count := len(np.unique(prompts.row_of[is_known])):
            rows = len(np.unique(prompts.row_of[is_held_out]))
            stages = ", here or in an earlier stage" if len(dataset.trained_before) else ""
            problem = f"{count:,} of the {rows:,} rows of evalUri have a prompt that is also trained{stages}"
            warnings.append(f"{problem}, so they are left out of the held-out rows")
        is_held_out &= ~is_known
    if warnings and not is_held_out.any() and spec.needs_held_out_rows:
        raise JobError(Reason.DATASET_INVALID, f"{warnings[0]}. But {_need_for_rows(spec)}", EVAL_URI_FIELD)
    return HeldOutSplit(is_trained & ~is_held_out, is_held_out, warnings)


def _need_for_rows(spec: FineTuneJobSpec) -> str:
    if spec.training.only_evaluates:
        fix = "give other rows, or remove evalUri and evalFraction to evaluate all of the dataset"
        return f"a job of no steps needs held-out rows; {fix}"
    only_grades_them = spec.graders and not spec.training.takes_rewards
    needed_by = "graders" if only_grades_them else "output.select best and training.earlyStoppingPatience"
    return f"{needed_by} need held-out rows; give other rows"


def _draw(prompts: Prompts, fraction: float, seed: int, trained_before: Hashes) -> Mask:
    """Draws a fraction of the groups, from those that an earlier stage has not trained."""
    group = prompts.groups()
    groups = int(group.max()) + 1
    count = _held_out_count(fraction, groups)
    is_eligible = np.ones(groups, bool)
    is_eligible[group[np.isin(prompts.keys, trained_before)]] = False
    eligible_number = np.where(is_eligible, np.cumsum(is_eligible) - 1, -1)
    return draw_groups(eligible_number[group], int(is_eligible.sum()), count, [seed])[prompts.row_of]


def _also_trained(prompts: Prompts, is_trained: Mask, trained_before: Hashes) -> Mask:
    """Marks the examples outside `is_trained` whose prompt is trained, by this job or by an earlier stage."""
    known = np.union1d(prompts.answered(is_trained), trained_before)
    return np.isin(prompts.keys, known)[prompts.row_of] & ~is_trained


def _held_out_count(fraction: float, groups: int) -> int:
    if groups == 1:
        message = "there is only one row or prompt, so none can be held out; add rows, or remove this field"
        raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.evalFraction")
    return min(max(round(fraction * groups), 1), groups - 1)
