"""Scores answers with a reward model in stock transformers. It runs in a grader's process."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from finetune_trainer.base.devices import DTYPES
from finetune_trainer.data.reward_input import Prompt, RewardInput, UnreadableText
from finetune_trainer.grading.functions import BadGrader
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import SEQUENCE_SCORES
from finetune_trainer.model.stock import load_stock


class RewardModel:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` come from `RewardModelSetup.to_wire`."""
        model_dir, adapter_dir = Path(settings["modelDir"]), settings["adapterDir"] and Path(settings["adapterDir"])
        self._device = torch.device(settings["device"])
        torch.set_num_threads(settings["threads"])
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        self._input = RewardInput(adapter_dir or model_dir)
        # transformers draws the rows of added tokens at random, and every rank must get the same ones.
        torch.manual_seed(0)
        # It would also report an adapter's head as missing from the base. Preparation has checked that none is.
        transformers.logging.set_verbosity(logging.ERROR)
        self._model = load_stock(
            find_architecture(model_dir, SEQUENCE_SCORES, trust_remote_code=False),
            model_dir,
            adapter=adapter_dir,
            vocabulary_size=settings["vocabularySize"],
            device=self._device,
            dtype=DTYPES[settings["precision"]],
            trust_code=False,
            quantization=None,
        )
        # Eager attention's memory grows with the square of the length. Models with a soft cap or sinks do need it.
        if self._model._supports_sdpa:
            self._model.set_attn_implementation("sdpa")

    def __call__(self, pairs: list[tuple[Prompt, str]]) -> list[float | None]:
        """Each text has a forward pass of its own, so that its score does not depend on the others in its batch."""
        texts = [self._tokens(prompt, answer) for prompt, answer in pairs]
        with torch.no_grad():
            outputs = [self._model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, 0] for ids in texts]
            scores: list[float] = torch.stack(outputs).float().tolist()
        if not all(map(math.isfinite, scores)):
            raise BadGrader("its score is not finite; if the job runs in fp16, set runtime.precision to fp32")
        return list(scores)

    def _tokens(self, prompt: Prompt, answer: str) -> torch.Tensor:
        try:
            ids, context = self._input.ids(prompt, answer), self._input.context
        except UnreadableText as error:
            raise BadGrader(str(error)) from error
        if context and len(ids) > context:
            problem = f"the prompt and the answer are {len(ids):,} of its tokens, and its context is {context:,}"
            raise BadGrader(f"{problem}; lower generation.maxNewTokens")
        return torch.tensor([ids], device=self._device)
