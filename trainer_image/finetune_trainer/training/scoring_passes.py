"""Runs an objective's scoring passes before a run's first step or its resume, and keeps their results in the output."""

import logging
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np

from finetune_api.spec.fields import Affects, settings_of
from finetune_api.spec.hardware import Precision
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.storage.entries import content_key
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_identity import model_hash
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.objectives.objective import ScoringPass
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.score_files import read_scores, write_scores
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_SAVE_SECONDS = 60
_LOGGED_PERCENT = 10


def complete_pass(
    scoring: ScoringPass,
    trainer: Trainer,
    attempt: OutputAttempt,
    channel: RankChannel,
    peers: Axis,
    progress_state: ProgressState,
) -> bool:
    """Collective. Finishes a scoring pass, and returns False if a signal interrupts it.

    Call it before a checkpoint is loaded, because the scores must come from the starting weights.
    """
    scores = trainer.feed.scores[scoring.name]
    key = peers.compute_on_rank_zero(
        lambda: scores_key(trainer.spec_as_trained, trainer.prepared, trainer.engine.precision)
    )
    if stored := peers.compute_on_rank_zero(lambda: read_scores(attempt.output, scoring.name, key, list(scores))):
        for split, own in scores.items():
            own[:] = stored[split]
    saved_at, logged = time.monotonic(), -_LOGGED_PERCENT
    for fraction in score_missing(scoring, trainer):
        channel.begin("scoring", 0)
        percent = int(100 * fraction)
        progress_state.record_scoring(scoring.name, scoring.description, percent, trainer.source.total_steps)
        if percent >= logged + _LOGGED_PERCENT or fraction == 1:
            log.info("scored %d%% of %s", percent, scoring.description)
            logged = percent
        (interrupted,) = peers.any(channel.stop_requested())
        if peers.is_rank_zero and (interrupted or fraction == 1 or time.monotonic() - saved_at > _SAVE_SECONDS):
            write_scores(attempt, scoring.name, key, scores)
            saved_at = time.monotonic()
        if interrupted:
            return False
    return True


def score_missing(scoring: ScoringPass, trainer: Trainer) -> Iterator[float]:
    """Collective. Scores the batches that lack scores, and yields the fraction done before each and at the end."""
    feed, engine = trainer.feed, trainer.engine
    scores, batches = feed.scores[scoring.name], feed.batches_to_score()
    missing = [(split, indices) for split, indices in batches if np.isnan(scores[split][indices]).any()]
    for done, (split, indices) in enumerate(missing, start=len(batches) - len(missing)):
        yield done / len(batches)
        micro_batches = feed.scoring_batch(split, indices, engine.collator)
        results = zip(micro_batches, engine.infer(scoring.score, micro_batches), strict=True)
        own = [(indices[list(micro_batch.example_indices)], result.numpy()) for micro_batch, result in results]
        for rank_results in engine.mesh.data.all_gather(own):
            for scored, values in rank_results:
                if not np.isfinite(values).all():
                    raise engine.non_finite(
                        f"Scoring {scoring.description} gave a value that is not finite.", updates=0
                    )
                scores[split][scored] = values
    if missing:
        yield 1.0


def scores_key(spec: FineTuneJobSpec, prepared: Prepared, precision: Precision) -> str:
    """Returns a hash of everything that scores may depend on. A needless change only costs another pass.

    `inputs_hash` covers the tokenizer and every field that affects the tokens, and an adapter's copy is named by a hash
    of all its files. The precision is included, because a loss would mistake a change in rounding for a change in the
    model.
    """
    adapter = PurePosixPath(prepared.adapter.folder).name if prepared.adapter else None
    weights = model_hash(prepared.base_files), adapter, prepared.vocabulary_size, prepared.new_token_ids
    examples = prepared.inputs_hash, prepared.data_hash
    return content_key(weights, examples, settings_of(spec, Affects.RESULT), precision)
