"""SDPA loses its flash back end on ROCm with several ranks, and only there. torch is only told that it is on ROCm."""

import pytest
import torch

from finetune_trainer.model.patches import rocm_sdpa
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.stock import random_rows


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hip", "ranks", "disabled", "applied"),
    [("7.0", 2, [], True), ("7.0", 1, [], False), (None, 2, [], False), ("7.0", 2, [rocm_sdpa.NAME], False)],
)
def test_when_it_applies(tmp_path, hip, ranks, disabled, applied):
    case = Case(save_tiny_model(tmp_path), random_rows([5]), {"runtime": {"disabledPatches": disabled}})

    def start():
        torch.version.hip = hip
        return case.engine().runtime, torch.backends.cuda.flash_sdp_enabled()

    for runtime, flash_enabled in run_ranks(ranks, start):
        assert runtime.patches == [rocm_sdpa.NAME] * applied
        assert flash_enabled != applied
        assert any("ROCm" in note for note in runtime.notes) == applied
