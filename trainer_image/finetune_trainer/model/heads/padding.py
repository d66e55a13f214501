"""Chooses the token that pads a classifier's batches.

Stock transformers scores a decoder's sequence at its last token that is not `pad_token_id`, and takes no batch without
one. The choice therefore decides which position is trained, and the export has to state it.
"""

import re
from pathlib import Path
from typing import Any

from upath import UPath

from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig, stop_token_ids
from finetune_trainer.data.tokenizer import declared_stop_ids, load_tokenizer

_SPARE_TOKENS = (re.compile("(?i)pad"), re.compile("(?i)reserved|unused"), re.compile("(?i)unk"))


def choose_pad_token(
    config_dir: Path, tokenizer_dir: Path | None, *, for_adapter: bool, trust_code: bool
) -> int | None:
    """Returns the model's own pad token if a tokenizer can pad with it, since an adapter loads with its base's config.

    Otherwise it prefers a special token that no text ends with, so that a score is the same whether or not the loader
    is told of the choice. The end token is the last resort.
    """
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    config, earlier = ModelConfig(UPath(config_dir)), ClassifierConfig.read(UPath(config_dir))
    own = earlier.pad_token_id if earlier and earlier.pad_token_id is not None else config.values.get("pad_token_id")
    rows = range(config.vocabulary_size or 2**31)
    if type(own) is not int or own not in rows:
        own = None
    # An encoder does not look for the token, and some number their positions from its id.
    if own is not None and config.outer.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return own
    if tokenizer_dir is None:
        return next((token for token in (own, *stop_token_ids(config.values)) if token is not None), None)
    tokenizer = load_tokenizer(tokenizer_dir, trust_code=trust_code)
    special = special_tokens(tokenizer)
    ends = {tokenizer.eos_token_id, *declared_stop_ids(config_dir)}
    spare = [index for pattern in _SPARE_TOKENS for index, text in special.items() if pattern.search(text)]
    if for_adapter:
        # A token that texts contain will do too. In full fine-tuning, the pad token's embedding would get no gradient.
        spare += [tokenizer.bos_token_id, *special]
    choices = [own, *(index for index in (tokenizer.pad_token_id, *spare) if index not in ends)]
    choices += [tokenizer.pad_token_id, tokenizer.eos_token_id]
    return next((index for index in choices if index in special and index in rows), own)


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Returns the tokens that can be named as the pad token without changing how any text is tokenized."""
    named = set(tokenizer.all_special_ids)
    added = sorted(tokenizer.added_tokens_decoder.items())
    return {index: token.content for index, token in added if token.special or index in named}
