"""Turns a prompt and its answer into the tokens that a reward model scores."""

from pathlib import Path
from typing import Any

from upath import UPath

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.chat.limits import within_limits
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.tokenizer import Tokenizer

Prompt = str | list[dict[str, Any]]


class UnreadableText(Exception):
    """The reward model cannot read the whole of this prompt and answer."""


class RewardInput:
    """Uses the reward model's own tokenizer and chat template, which `folder` holds beside its config."""

    def __init__(self, folder: Path) -> None:
        tokenizer = Tokenizer(folder, ModelSpec(uri=str(folder)))
        self._tokenizer, self._control_token = tokenizer.stock, tokenizer.control_pattern
        self.context = ModelConfig(UPath(folder)).context_length

    def ids(self, prompt: Prompt, answer: str) -> list[int]:
        """Returns all tokens, however many they are.

        A prompt of text becomes the user's turn, as it did for the model that answered it, and as it does in the pairs
        from which a reward model is trained.
        """
        if not self._tokenizer.chat_template:
            if not isinstance(prompt, str):
                raise UnreadableText("the prompt is a chat, and the reward model has no chat template")
            return list(self._tokenizer.encode(prompt + answer, verbose=False))
        if isinstance(prompt, str) and self._control_token.match(prompt.lstrip()):
            raise UnreadableText("the prompt is already written in a chat template, so give it as messages")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = within_limits(lambda: self._render([*turns, {"role": "assistant", "content": answer}]))
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _render(self, messages: list[dict[str, Any]]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and fails in any way that Python can.
            raise UnreadableText(f"the reward model's chat template refuses it: {error!s:.200}") from error
