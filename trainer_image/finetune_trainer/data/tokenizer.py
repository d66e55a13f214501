"""The model's tokenizer, with the template that it will be trained and exported with."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from upath import UPath

from finetune_api.chat_templates import TEMPLATE_NAMES
from finetune_api.paths import is_confined
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.examples import STORED, Tokens
from finetune_trainer.data.sources.model_config import ModelConfig, stop_token_ids
from finetune_trainer.data.sources.model_files import PROCESSOR_TEMPLATE, read_json, unsupported

_MATCHES_NOTHING = "(?!)"
_PIECE_CHARACTERS = 2**20
"""The size of the pieces in which long text is tokenized. The library needs hundreds of bytes for each character."""
_BETWEEN_WORDS = re.compile(r"(?<=\w)(?= \w)|(?<=\S)(?=\n\w)")
_CONTEXT_CHARACTERS = 256
_CONTEXT_TOKENS = 16
_REPEATED_TOKEN = re.compile(r"(<image>|<image_soft_token>|<\|image_pad\|>|\[IMG\])\1{3,}")
"""A run of image tokens. It is abbreviated for display, since hundreds of them would bury the text around an image."""
_SPARE_TOKENS = 256
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")


class Tokenizer:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.stock = load_tokenizer(folder, trust_code=spec.trust_remote_code)
        """transformers' own tokenizer object."""
        self.backend = self.stock.backend_tokenizer if self.stock.is_fast else None
        if self.backend:
            # tokenizer.json may hold padding and truncation settings that were active when it was saved.
            self.backend.no_padding()
            self.backend.no_truncation()
        assert spec.template_address is None, "preparation replaces an address by the template's text"
        if spec.chat_template in TEMPLATE_NAMES:
            self._use_own_template(spec.chat_template)
        elif spec.chat_template:
            self.stock.chat_template = spec.chat_template
        elif not self.stock.chat_template and (folder / PROCESSOR_TEMPLATE).exists():
            # Some multimodal models keep their template with the processor, which is where servers then take it from.
            self.stock.chat_template = read_json(UPath(folder / PROCESSOR_TEMPLATE)).get("chat_template")
        requested = list(spec.special_tokens or ())
        if spec.chat_template == "chatml":
            known = {*requested, *self.stock.get_added_vocab()}
            requested += [token for token in _CHATML_TOKENS if token not in known]
        if requested:
            self.stock.add_special_tokens({"extra_special_tokens": requested}, replace_extra_special_tokens=False)
        self.added: dict[str, int] = {
            token.content: index
            for index, token in self.stock.added_tokens_decoder.items()
            if not token.content.isspace()
        }
        """The tokenizer's added tokens, such as <|im_end|>, with their ids."""
        self._added_pattern = any_of(self.added)
        self.requested = requested
        """The tokens of spec.model.specialTokens, and ChatML's if they had to be added."""
        self.requested_ids: list[int] = self.stock.convert_tokens_to_ids(requested)
        special = {token.content for token in self.stock.added_tokens_decoder.values() if token.special}
        self.control_tokens = (special & self.added.keys()) - {*requested, self.stock.unk_token}
        """The special tokens that should not occur in ordinary text."""
        self.control_pattern = any_of(self.control_tokens)
        stop_ids = {self.stock.eos_token_id, *declared_stop_ids(folder)}
        self.known_stops = [token for token, index in self.added.items() if index in stop_ids]

    def use_default_template(self) -> None:
        if not self.stock.eos_token:
            raise unsupported("its tokenizer has neither a chat template nor an eos_token to end an answer with")
        self._use_own_template("default_template")

    def _use_own_template(self, name: str) -> None:
        template = files("finetune_trainer.data.chat").joinpath(f"{name}.jinja").read_text()
        if "eos_token" in template and not self.stock.eos_token:
            raise unsupported(f"its tokenizer has no eos_token, with which {name} ends an answer; use chatml")
        leading_tokens = "{{- bos_token -}}" if self.adds_bos else ""
        if name == "alpaca" and self.adds_bos and self.encode(f"{self.stock.bos_token} A") == self.stock.encode("A"):
            # SentencePiece puts a space before a text, as in Stanford's training, but not after a BOS that is written.
            leading_tokens = "{{- bos_token + ' ' -}}"
        self.stock.chat_template = template.replace("{{- leading_tokens -}}", leading_tokens)

    @property
    def adds_bos(self) -> bool:
        return self.surrounding_special_ids[0][:1] == [self.stock.bos_token_id]

    @cached_property
    def surrounding_special_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after plain text."""
        bare, with_special = self.encode("A"), self.stock.encode("A")
        start = next((i for i in range(len(with_special)) if with_special[i : i + len(bare)] == bare), 0)
        return with_special[:start], with_special[start + len(bare) :]

    @cached_property
    def special_ids(self) -> list[int]:
        """The ids of the special tokens, except for spec.model.specialTokens, which are meant to be trained."""
        return [token for token in self.stock.all_special_ids if token not in self.requested_ids]

    def added_in(self, text: str) -> list[str]:
        return self._added_pattern.findall(text)

    def encode(self, text: str) -> list[int]:
        """Tokenizes the text without adding special tokens."""
        if self.backend:
            return list(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self.stock.encode(text, add_special_tokens=False, verbose=False))

    def encode_long(self, text: str) -> Tokens:
        """Works like `encode`, in bounded memory however long the text is."""
        pieces = [np.empty(0, STORED)]
        for start, end in _pieces(text):
            # The text before a piece keeps the tokenizer from treating it as the start of a text.
            context = text[max(0, start - _CONTEXT_CHARACTERS) : start] if _BETWEEN_WORDS.match(text, start) else ""
            skipped = len(self.encode(context)) if context else 0
            pieces.append(np.array(self.encode(context + text[start:end])[skipped:], STORED))
        return np.concatenate(pieces)

    def prefix_with_tokens(self, text: str, tokens: int) -> str:
        """Returns a prefix with more than `tokens` tokens, or the whole text. The rest need not be tokenized."""
        size = 8 * (tokens + _SPARE_TOKENS)
        # The tokens next to a cut may differ from the whole text's, so some spare ones are required.
        while size < len(text) and len(self.encode_long(text[:size])) <= tokens + _SPARE_TOKENS:
            size *= 2
        return text[:size]

    def decode(self, ids: list[int]) -> str:
        return str(self.stock.decode(ids, clean_up_tokenization_spaces=False))


def decode_runs(tokenizer: Tokenizer | None, ids: list[int], lengths: Iterable[int]) -> Iterator[str]:
    """Yields the text of each run of tokens or, without a tokenizer, the token ids as text."""

    def decoded(first: int, end: int) -> str:
        text = tokenizer.decode(ids[first:end]) if tokenizer else "".join(f" {token}" for token in ids[first:end])
        return text.rstrip("\ufffd") if end < len(ids) else text  # The next run completes a partial character.

    end = 0
    for length in lengths:
        start, end = end, end + length
        # Some tokens before the run are decoded with it, because a tokenizer may drop the space that opens a piece.
        first = max(0, start - _CONTEXT_TOKENS)
        text = decoded(first, end)[len(decoded(first, start)) :]
        yield _REPEATED_TOKEN.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1]):,} ", text)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(set(tokens), key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def _pieces(text: str) -> Iterator[tuple[int, int]]:
    """Yields ranges of the text that end between two words, so that no token is split, if such a place is nearby."""
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if boundary := _BETWEEN_WORDS.search(text, end, end + _PIECE_CHARACTERS // 4):
            end = boundary.start()
        yield start, end
        start = end


def load_tokenizer(folder: Path, *, trust_code: bool) -> Any:
    # Importing transformers takes seconds, which a cached preparation need not spend.
    from transformers import AutoTokenizer

    # tiktoken would cache a vocabulary by its path, and go on using the copy after the file has changed.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    unset = {} if trust_code else dict.fromkeys(_settings_that_name_files(folder))
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code, local_files_only=True, **unset)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        needs_code = "trust_remote_code" in str(error)
        problem = "it is custom code; read it, then set spec.model.trustRemoteCode" if needs_code else f"{error!s:.300}"
        raise unsupported(f"cannot load its tokenizer: {problem}") from error


def _settings_that_name_files(folder: Path) -> list[str]:
    """Returns the keys of tokenizer_config.json that hold file paths, so that the caller can unset them.

    transformers would open those paths wherever they point. Without them, it uses the folder's own files. They are not
    refused, because old versions of transformers saved local paths there.
    """
    file = UPath(folder / "tokenizer_config.json")
    settings = read_json(file) if file.exists() else {}
    paths = [*(settings.get("fast_tokenizer_files") or ()), *(settings.get("init_inputs") or ())]
    if settings.get("init_inputs") or not all(isinstance(path, str) and is_confined(path) for path in paths):
        problem = f"{file.name} names {paths!r:.200}, which might not be inside the model's folder"
        raise unsupported(f"{problem}; remove fast_tokenizer_files and init_inputs from it")
    paths_by_key = (key for key, value in settings.items() if isinstance(value, str))
    return [key for key in paths_by_key if key.endswith("_file") or key in ("vocab", "merges")]


def declared_stop_ids(folder: Path) -> list[int]:
    """Returns the tokens at which transformers' `generate` stops for the model in this folder."""
    generation = UPath(folder / "generation_config.json")
    return stop_token_ids(read_json(generation) if generation.exists() else ModelConfig(UPath(folder)).values)
