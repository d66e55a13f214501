"""The export check of a sequence head, which compares scores: of each sequence alone, and in a padded batch."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.checks.export import ExportCheck
from finetune_trainer.data.examples import Tokens
from finetune_trainer.data.tokenizer import load_tokenizer
from finetune_trainer.output.record import ExportCheckResult
from finetune_trainer.packing.documents import Document, scored_document

log = logging.getLogger(__name__)

_LENGTHS = (128, 96, 64, 48, 32, 16)


def documents_to_score(ids: Tokens, pad_token_id: int | None) -> list[Document]:
    """Returns pieces of a sequence in several lengths, and one that ends in the pad token, as a finished text may."""
    pieces = [ids[: max(1, length * min(len(ids), _LENGTHS[0]) // _LENGTHS[0])] for length in _LENGTHS]
    pieces.append(ids[-_LENGTHS[0] :])
    if pad_token_id is not None:
        pieces.append(np.append(pieces[-2], pad_token_id))
    return list(map(scored_document, pieces))


class ScoresCheck(ExportCheck):
    def _trained_result(self) -> ExportCheckResult:
        return ExportCheckResult(trained_score=float(self.trained_outputs.abs().mean()))

    def _outputs_of(self, model: Any, directory: Path) -> Tensor:
        scores = self.architecture.head.stock_forward(model, [self.documents], None).sequence_scores()[0].cpu()
        if directory != self.prepared.model_dir:
            self._check_padded_batch(model, directory, scores)
        return scores

    def _compared(self, outputs: Tensor) -> dict[str, float]:
        if difference := self._excess_difference(outputs, self.trained_outputs):
            raise CheckFailed(f"its scores of one example differ from the trainer's by {difference:.2g} on average")
        return {"loaded_score": float(outputs.abs().mean())}

    def _check_padded_batch(self, model: Any, directory: Path, alone: Tensor) -> None:
        """Raises CheckFailed if the export's own tokenizer pads a batch so that the scores change."""
        pad = getattr(model.config.get_text_config(), "pad_token_id", None)
        if pad is None:
            log.warning("The model has neither a pad token nor an end token, so it takes one sequence at a time")
            return

        def difference(input_ids: Tensor, attention_mask: Tensor) -> float | None:
            logits = model(input_ids=input_ids.to(model.device), attention_mask=attention_mask.to(model.device)).logits
            return self._excess_difference(logits.float().cpu(), alone)

        rows = [torch.from_numpy(document.tokens) for document in self.documents]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        if own := difference(pad_sequence(rows, batch_first=True, padding_value=pad), mask):
            log.warning("Padding changes this architecture's scores, here by %.2g. Give it one sequence at a time", own)
            return
        tokenizer = load_tokenizer(directory, trust_code=self.trusts_code) if self.prepared.tokenizer_dir else None
        if tokenizer is not None and tokenizer.pad_token_id is not None:
            batch = tokenizer.pad({"input_ids": [row.tolist() for row in rows]}, return_attention_mask=True)
            if own := difference(torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])):
                raise CheckFailed(f"its scores change by {own:.2g} in a batch that its tokenizer pads")

    def _excess_difference(self, found: Tensor, expected: Tensor) -> float | None:
        """Returns the mean difference between two sets of scores, if it is more than rounding explains."""
        if found.shape != expected.shape:
            raise CheckFailed(f"it gives {found.size(-1)} scores, where {expected.size(-1)} were trained")
        difference = float((found - expected).abs().mean())
        return None if difference <= self._allowed * max(1, float(expected.abs().max())) else difference
