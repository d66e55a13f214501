"""Hashes the prompts of a row, so that equal prompts can be found in other rows, files and runs.

A finished run stores these hashes for its next stage, so the method must never change.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from finetune_trainer.data.examples import IGNORED, STORED, Tokens, TokenSequence
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import Message

HASH_BYTES = 8
_LABEL_CHARACTERS, _LABEL_WORDS = 64, 6


def prompt_hashes(chat: Chat, default_system: str | None, pixel_hashes: Sequence[bytes]) -> list[bytes]:
    """Returns one hash for each trained answer, computed from the messages before it.

    Neither the template nor the job's own system prompt counts, since another stage may use others.
    """
    digest = hashlib.blake2b(digest_size=HASH_BYTES)
    images = iter(pixel_hashes)
    hashes, has_question = [], False
    for message in chat.messages:
        role, text = message["role"], message["content"]
        is_trained = role == "assistant" and message.get("weight") != 0
        if is_trained and has_question:
            hashes.append(digest.digest())
        if (role, text) == ("system", default_system):
            continue
        has_question |= role != "assistant" and bool(text.strip())
        calls = "".join(map(_call_text, message.get("tool_calls", ())))
        digest.update(f"\0{role}\0{text.strip()}{calls}".encode(errors="replace"))
        for _ in range(text.count(IMAGE_MARK) if chat.has_images else 0):
            digest.update(next(images))
    # A chat without any prompt is identified by the hash of all its messages.
    return hashes or [digest.digest()]


def _call_text(call: Message) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return to_json([name, parse_json(arguments) if isinstance(arguments, str) else arguments])


def token_prompt_hash(sequence: TokenSequence) -> bytes:
    """Returns a hash of the tokens before the last trained span, or of all tokens if all are trained."""
    is_trained = sequence.labels != IGNORED
    starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    # A single untrained token at the start is BOS, and no prompt.
    prompt = sequence.input_ids[: starts[-1]] if len(starts) and starts[-1] > 1 else sequence.input_ids
    return tokens_hash(prompt)


def tokens_hash(ids: Tokens) -> bytes:
    return hashlib.blake2b(ids.astype(STORED).tobytes(), digest_size=HASH_BYTES).digest()


def label_of(chat: Chat) -> str | None:
    """Returns the chat's last message if it is an answer that is short enough to be a class label, or else None."""
    last = chat.messages[-1]
    text: str = last["content"].strip()
    is_short = 0 < len(text) <= _LABEL_CHARACTERS and len(text.split()) <= _LABEL_WORDS
    return text if last["role"] == "assistant" and is_short else None
