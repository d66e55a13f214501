"""Completes DPO's reference before a run's first step or its resume, and keeps it in the output as it grows."""

import logging
import time
from pathlib import PurePosixPath

from finetune_api.spec.fields import Affects, settings_of
from finetune_api.spec.hardware import Precision
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.peers import Peers
from finetune_trainer.base.storage.entries import content_key
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_identity import model_hash
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.reference_file import read_reference, write_reference
from finetune_trainer.training.engine import Engine
from finetune_trainer.training.reference import NonFiniteReference

log = logging.getLogger(__name__)

_SAVE_SECONDS = 60
_LOGGED_PERCENT = 10


def complete_reference(
    engine: Engine, attempt: OutputAttempt, channel: RankChannel, peers: Peers, progress_state: ProgressState
) -> bool:
    """Collective, and before a checkpoint is loaded. Returns False if a signal has interrupted it."""
    reference = engine.reference
    if reference is None:
        return True
    key = peers.compute_on_rank_zero(lambda: reference_key(engine.spec, engine.prepared, engine.precision))
    if stored := peers.compute_on_rank_zero(lambda: read_reference(attempt.output, key, list(reference.sums))):
        reference.restore(stored)
    saved_at, logged = time.monotonic(), -_LOGGED_PERCENT
    try:
        for share in reference.score():
            channel.begin("scoring the reference", 0)
            percent = int(100 * share)
            progress_state.record_reference(percent, engine.total_steps)
            if percent >= logged + _LOGGED_PERCENT or share == 1:
                log.info("scored %d%% of the pairs with the reference model", percent)
                logged = percent
            (interrupted,) = peers.any(channel.stop_requested())
            if peers.is_rank_zero and (interrupted or share == 1 or time.monotonic() - saved_at > _SAVE_SECONDS):
                write_reference(attempt, key, reference.sums)
                saved_at = time.monotonic()
            if interrupted:
                return False
    except NonFiniteReference as error:
        raise engine.non_finite("A pair's log-probability under the reference is not finite.", updates=0) from error
    return True


def reference_key(spec: FineTuneJobSpec, prepared: Prepared, precision: Precision) -> str:
    """A hash of all that the reference may depend on. A needless change only costs another pass over the pairs.

    `inputs_hash` covers the tokenizer and every field that affects the tokens, and an adapter's copy is named by a
    hash of all its files. The precision is the one that was chosen, since other rounding would count as a reward.
    """
    adapter = PurePosixPath(prepared.adapter.folder).name if prepared.adapter else None
    weights = model_hash(prepared.base_files), adapter, prepared.vocabulary_size, prepared.new_token_ids
    examples = prepared.inputs_hash, prepared.data_hash
    return content_key(weights, examples, settings_of(spec, Affects.RESULT), precision)
