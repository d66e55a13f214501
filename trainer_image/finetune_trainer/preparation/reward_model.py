"""Refuses a grader's model that would not give a trained score for the whole of each prompt and answer."""

import logging
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.facts import DataFacts
from finetune_api.named_models import MODEL_FIELD
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GenerationSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.base.storage.scratch import check_disk_request
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.data.reward_input import RewardInput, UnreadableText
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import has_tokenizer, unsupported
from finetune_trainer.data.sources.model_folder import ModelFolder, listed_files
from finetune_trainer.data.sources.model_support import check_trainable
from finetune_trainer.data.sources.quantized_files import find_scheme
from finetune_trainer.model.heads.head import SEQUENCE_SCORES

_TRAIN_ONE = "name a reward model, or train one with the objective reward"
_MARK = "Zq7answer"


def check_reward_model_kind(folder: Path) -> None:
    """Refuses a model that is not a sequence classifier with one output. `folder` holds its config."""
    check_trainable(ModelConfig(UPath(folder)), SEQUENCE_SCORES.task, trust_code=False)
    classifier = ClassifierConfig.read(UPath(folder))
    if classifier is None:
        raise unsupported(f"it is not a ...ForSequenceClassification, so it gives no score; {_TRAIN_ONE}")
    if (outputs := len(classifier.names)) != 1:
        raise unsupported(f"it is a classifier with {outputs} outputs, and a grader gives one score; {_TRAIN_ONE}")


def check_reward_model_weights(model: ModelFolder, config_dir: Path) -> None:
    """Refuses a model of which transformers would draw a weight at random, because its files lack it."""
    # These import torch, which takes seconds.
    import transformers

    from finetune_trainer.model.architecture import find_architecture
    from finetune_trainer.model.earlier_adapter import EarlierAdapter
    from finetune_trainer.model.stock import load_empty
    from finetune_trainer.model.weight_changes import Replacement

    base, classifier = replace(model, adapter_path=None), ClassifierConfig.read(UPath(config_dir))
    if find_scheme(ModelConfig(base.path)) and not is_local(base.path):
        size = sum((base.path / name).stat().st_size for name in base.weight_files)
        check_disk_request(Path(tempfile.gettempdir()), size)
        base = replace(base, path=UPath(base.local(weights=True)))
    find = partial(find_architecture, head=SEQUENCE_SCORES, trust_remote_code=False, classifier=classifier)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)  # Its own report would call an adapter's head untrained.
    try:
        _, missing = load_empty(find(base.local(weights=False)), base)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if model.adapter_path:
        adapter = EarlierAdapter.read(config_dir, find(config_dir))
        changes = (adapter.changes | adapter.head_changes).items()
        missing -= {name for name, own in changes if any(isinstance(change, Replacement) for change in own)}
    if missing:
        raise unsupported(f"its files lack {min(missing)}, so its scores would be random; {_TRAIN_ONE}")


def check_reward_model_fits(
    spec: FineTuneJobSpec,
    folder: Path,
    data: DataFacts,
    held_out: Iterable[PromptRow],
    training: Iterable[PromptRow] | None,
) -> None:
    """Refuses rows that the model could not read whole. `folder` holds its config and tokenizer."""
    if data.images:
        raise _bad_rows("the rows have images, and a reward model reads only text; choose another kind of grader")
    if not has_tokenizer(listed_files(UPath(folder))):
        raise unsupported("it has no tokenizer; save its own into its folder")
    reward_input, new_tokens = RewardInput(folder), (spec.generation or GenerationSpec()).max_new_tokens
    graded_training = training if spec.training.takes_rewards else None
    for number, row in enumerate(chain(held_out, graded_training or ())):
        report_alive()
        try:
            ids = reward_input.ids(row.prompt, "")
            if number == 0 and ids == reward_input.ids(row.prompt, _MARK):
                raise UnreadableText("the reward model's chat template leaves the answer out")
        except UnreadableText as error:
            raise _bad_rows(f"{row.place}: {error}; correct the row, or name another reward model") from error
        if reward_input.context and len(ids) + new_tokens > reward_input.context:
            problem = f"{row.place} takes {len(ids):,} of the reward model's {reward_input.context:,} tokens"
            room = f"which leaves no room for an answer of {new_tokens:,}"
            raise _bad_rows(f"{problem}, {room}; lower generation.maxNewTokens, or remove the longest rows")


def _bad_rows(message: str) -> JobError:
    return JobError(Reason.DATASET_INVALID, printable(message), MODEL_FIELD)
