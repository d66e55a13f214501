"""Which examples form a step."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from finetune_api.spec.training import TrainingSpec
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.objectives.masked_lm import masked_document
from finetune_trainer.packing.steps import StepSchedule

lengths = st.lists(st.integers(2, 50), min_size=1, max_size=40).map(np.array)
step_sizes = st.builds(dict, batchSize=st.integers(1, 9)) | st.builds(dict, tokensPerStep=st.integers(1, 120))


def steps_of(lengths, **training):
    steps = StepSchedule(np.asarray(lengths), TrainingSpec(**training).resolved(lora=False))
    return [(epoch, indices.tolist()) for epoch, indices in map(steps.examples, range(1, steps.total + 1))]


@given(lengths, step_sizes, st.integers(1, 3), st.booleans())
def test_every_epoch_holds_every_example_once(lengths, size, epochs, shuffle):
    steps = steps_of(lengths, epochs=epochs, shuffle=shuffle, **size)

    assert {epoch for epoch, _ in steps} == set(range(epochs))
    for wanted in range(epochs):
        seen = [index for epoch, indices in steps if epoch == wanted for index in indices]
        assert (sorted(seen) if shuffle else seen) == list(range(len(lengths)))
    for _, indices in steps:
        assert len(indices) <= size.get("batchSize", len(lengths))
        assert len(indices) == 1 or lengths[indices].sum() <= size.get("tokensPerStep", np.inf)


def test_max_steps_runs_into_later_epochs_and_keeps_the_short_last_step():
    steps = steps_of([5] * 3, maxSteps=5, batchSize=2, shuffle=False)

    assert steps == [(0, [0, 1]), (0, [2]), (1, [0, 1]), (1, [2]), (2, [0, 1])]


@given(step_sizes)
def test_a_huge_max_steps_costs_nothing_in_advance_and_changes_no_step(size):
    training = TrainingSpec(maxSteps=10**8, **size).resolved(lora=False)
    steps = StepSchedule(np.arange(2, 18), training)

    epoch, indices = steps.examples(40)
    assert (epoch, indices.tolist()) == steps_of(range(2, 18), epochs=40, **size)[39]


def test_tokens_per_step_fills_each_step_with_whole_examples():
    steps = steps_of([4, 6, 1, 30, 9, 1], tokensPerStep=10, shuffle=False)

    assert [indices for _, indices in steps] == [[0, 1], [2], [3], [4, 5]]


def test_the_shuffled_order_never_changes_because_checkpoints_rely_on_it():
    assert steps_of([5] * 6, epochs=2, seed=3) == [(0, [1, 4, 2, 0, 3, 5]), (1, [1, 0, 3, 2, 4, 5])]


def test_masking_hides_a_share_of_the_labelled_tokens():
    ids = np.full(20_000, 7)
    labels = np.where(np.arange(len(ids)) % 2, ids, IGNORED)
    document = masked_document(ids, labels, np.random.RandomState(0), mask_token=3, vocabulary_size=1000)

    chosen = document.targets != IGNORED
    assert not chosen[::2].any()
    assert (document.tokens[~chosen] == 7).all()
    assert (document.targets[chosen] == 7).all()
    assert 0.14 < chosen.sum() / 10_000 < 0.16
    assert 0.77 < (document.tokens[chosen] == 3).mean() < 0.83
    assert 0.07 < (document.tokens[chosen] == 7).mean() < 0.13


@given(st.integers(0, 1000))
def test_masking_always_leaves_something_to_learn(seed):
    document = masked_document([1, 9, 2], [IGNORED, 9, IGNORED], np.random.RandomState(seed), 3, 100)

    assert document.targets.tolist() == [IGNORED, 9, IGNORED]
