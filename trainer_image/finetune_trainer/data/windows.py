"""Plain text split into windows of at most maxLength tokens, each framed as the model expects."""

import numpy as np

from finetune_trainer.data.examples import IGNORED, STORED, Example
from finetune_trainer.data.tokenizer import Tokenizer


def causal_windows(ids: list[int], tokenizer: Tokenizer, max_length: int, *, ends: bool) -> list[Example]:
    """Each window opens with BOS if the model uses one, and EOS follows the text's last token."""
    opening, _ = tokenizer.frame
    if ids[: len(opening)] == opening:
        ids = ids[len(opening) :]
    end_token = tokenizer.stock.eos_token_id
    if ids and ends and end_token is not None and ids[-1] != end_token:
        ids = [*ids, end_token]
    size = max(1, max_length - len(opening))
    windows = []
    for start in range(0, len(ids), size):
        # A last token on its own would have nothing to be predicted from.
        alone = start > 0 and start == len(ids) - 1 and not opening
        window = np.array(opening + ids[start - alone : start + size], STORED)
        windows.append(Example(window, window))
    return windows


def masked_windows(ids: list[int], tokenizer: Tokenizer, max_length: int) -> list[Example]:
    opening, closing = tokenizer.frame
    size = max(1, max_length - len(opening) - len(closing))
    windows = (np.array(opening + ids[start : start + size] + closing, STORED) for start in range(0, len(ids), size))
    return [Example(window, np.where(np.isin(window, tokenizer.special_ids), IGNORED, window)) for window in windows]
