"""Fused kernels get document boundaries only if they prove to respect them. The mixers here are stand-ins."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from finetune_trainer.attention.function import AttentionContext, use_attention_context
from finetune_trainer.base.mesh import Axis
from finetune_trainer.model.patches import recurrent_state
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packs import pack_documents


class RunningSumMixer(nn.Module):
    hidden_size = 4

    def __init__(self, boundaries):
        super().__init__()
        self.weight, self.boundaries, self.calls = nn.Parameter(torch.ones(4)), boundaries, 0

    def forward(self, hidden_states, seq_idx=None, cu_seq_lens_q=None):
        self.calls += 1
        if seq_idx is None or self.boundaries == "ignored":
            return hidden_states.cumsum(1) * self.weight
        if self.boundaries == "refused":
            raise ValueError("no boundaries here")
        assert seq_idx.dtype == torch.int32
        assert torch.equal(seq_idx[0].bincount(), cu_seq_lens_q.diff())
        return (seq_idx == seq_idx.T).tril().float() @ hidden_states * self.weight


@pytest.mark.parametrize(
    ("boundaries", "calls", "causes"),
    [("respected", 1, []), ("ignored", 2, ["the output is off"]), ("refused", 2, ["no boundaries here"])],
)
def test_state_never_crosses_documents(monkeypatch, boundaries, calls, causes):
    monkeypatch.setattr(recurrent_state, "fused_kernels_installed", lambda _: True)
    mixer = RunningSumMixer(boundaries)
    pack = pack_documents([next_token_document(np.arange(length), np.arange(length)) for length in (3, 2)])

    model, mesh = nn.Sequential(mixer), SimpleNamespace(device=torch.device("cpu"), world=Axis())

    notes = recurrent_state.pass_boundaries(model, set(), mesh, torch.float32)
    assert recurrent_state.apply(model)
    with use_attention_context(AttentionContext(pack, kernel=None)):
        output = mixer(torch.ones(1, 5, 4))

    assert output[0, :, 0].tolist() == [1, 2, 3, 1, 2]
    assert mixer.calls == calls
    assert all(cause in note for cause, note in zip(causes, notes, strict=True))
