"""The model's tokenizer, with the template that it will be trained and exported with."""

import re
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from upath import UPath

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.sources.model_config import ModelConfig, stop_token_ids
from finetune_trainer.data.sources.model_files import read_json, unsupported

_MATCHES_NOTHING = "(?!)"


class Tokenizer:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.stock = _load(folder, spec.trust_remote_code)
        """transformers' own tokenizer object."""
        if spec.chat_template:
            self.stock.chat_template = spec.chat_template
        self.added: dict[str, int] = {
            token.content: index
            for index, token in self.stock.added_tokens_decoder.items()
            if not token.content.isspace()
        }
        """The tokenizer's added tokens, such as <|im_end|>, with their ids."""
        longest_first = sorted(self.added, key=len, reverse=True)
        self._added_pattern = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)
        stop_ids = {self.stock.eos_token_id, *_declared_stop_ids(UPath(folder))}
        self.known_stops = [token for token, index in self.added.items() if index in stop_ids]
        self.backend = self.stock.backend_tokenizer if self.stock.is_fast else None
        if self.backend:
            # tokenizer.json may hold padding and truncation settings that were active when it was saved.
            self.backend.no_padding()
            self.backend.no_truncation()

    def use_default_template(self) -> None:
        if not self.stock.eos_token:
            raise unsupported("its tokenizer has neither a chat template nor an eos_token to end an answer with")
        template = files("finetune_trainer.data.chat").joinpath("default_template.jinja").read_text()
        leading_tokens = "{{- bos_token -}}" if self.adds_bos else ""
        self.stock.chat_template = template.replace("{{- leading_tokens -}}", leading_tokens)

    @property
    def adds_bos(self) -> bool:
        return self.frame[0][:1] == [self.stock.bos_token_id]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after plain text."""
        bare, framed = self.encode("A"), self.stock.encode("A")
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def special_ids(self) -> list[int]:
        return list(self.stock.all_special_ids)

    def added_in(self, text: str) -> list[str]:
        return self._added_pattern.findall(text)

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens."""
        if self.backend:
            return list(self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self.stock.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.stock.decode(ids, clean_up_tokenization_spaces=False))


def _load(folder: Path, trust_code: bool) -> Any:
    # Importing transformers takes seconds, which a cached preparation need not spend.
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_code, local_files_only=True)
    except Exception as error:  # The tokenizers library raises a bare Exception.
        needs_code = "trust_remote_code" in str(error)
        problem = "it is custom code; read it, then set spec.model.trustRemoteCode" if needs_code else f"{error!s:.300}"
        raise unsupported(f"cannot load its tokenizer: {problem}") from error


def _declared_stop_ids(folder: UPath) -> list[int]:
    generation = folder / "generation_config.json"
    return stop_token_ids(read_json(generation) if generation.exists() else ModelConfig(folder).values)
