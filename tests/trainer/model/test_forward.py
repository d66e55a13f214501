"""A hybrid's forward pass does not read its mask back from the device."""

import torch
from transformers import masking_utils
from transformers.models.nemotron_h import modeling_nemotron_h

from finetune_trainer.model.forward import ModelWithLoss, logits_of
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from support.models import tiny_model
from support.stock import random_rows


def test_a_hybrid_does_not_search_its_mask_for_padding(monkeypatch):
    searches, search = [], torch.all
    monkeypatch.setattr(torch, "all", lambda mask: searches.append(mask) or search(mask))
    model = tiny_model("nemotron_h").eval()
    document = next_token_document(*random_rows([9])[0])
    micro_batch = Packer().micro_batch([[document]], 1)
    (pack,) = micro_batch.packs

    own = CAUSAL_LM.packed_forward(ModelWithLoss(model, None, None, None), micro_batch, torch.ones(())).token_logprobs()
    assert not searches

    stock = logits_of(model, pack.tokens[None]).log_softmax(-1)[pack.predictor_indices, pack.targets]
    assert len(searches) == 1
    assert modeling_nemotron_h.create_recurrent_attention_mask is masking_utils.create_recurrent_attention_mask
    torch.testing.assert_close(own, stock)
