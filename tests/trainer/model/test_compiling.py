"""Compiled blocks give stock's result, and new pack lengths compile nothing new."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from finetune_api.errors import JobError
from support.engines import Case, record_steps
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

COMPILED = {"runtime": {"compile": True}, "training": {"batchSize": 2}}
ROWS = random_rows([9, 14, 30, 5, 21, 40, 7])


@pytest.mark.slow
def test_one_compilation_serves_every_layer_and_length(tmp_path, monkeypatch):
    # Tracing decides what is compiled again. Generating code for it would only add a minute.
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    monkeypatch.setenv("CXX", "true")
    folder, plan = save_tiny_model(tmp_path), {"activationCheckpointing": True}

    def train_and_count():
        trainer, counts = Case(folder, ROWS, COMPILED, plan).trainer(), []
        trainer.engine.optimizer.register_step_pre_hook(lambda *_: counts.append(counter.frame_count))
        return record_steps(trainer), counts[0], counts[-1]

    record, first, last = run_ranks(2, train_and_count)[0]

    assert 0 < first == last
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS[:2]))


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")

    with pytest.raises(JobError, match=r"spec\.runtime\.compile.*no-such-compiler"):
        Case(save_tiny_model(tmp_path), ROWS, COMPILED).train()
