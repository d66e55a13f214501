"""Slow work shows that it is alive, and work that hangs does not."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from filelock import FileLock
from transformers import core_model_loading
from upath import UPath

from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive, take_alive
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.base.storage import entries
from finetune_trainer.checks import export
from finetune_trainer.launch import rank, rendezvous
from finetune_trainer.launch.watchdog import STALL_VARIABLE, guard_against_stalls
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.runs import TinyJob, free_port, wait_until
from support.stock import random_rows


@pytest.mark.slow
@pytest.mark.parametrize("work", ["download", "computation"])
def test_a_launcher_is_ended_only_once_its_slow_work_hangs(tmp_path, monkeypatch, work):
    monkeypatch.setenv(STALL_VARIABLE, "1")
    take_piece = report_alive if work == "computation" else lambda: (tmp_path / "part").write_bytes(bytes(2**17))
    failures = []
    guard_against_stalls("preparing", failures.append)

    for _ in range(25):
        take_piece()
        time.sleep(0.1)
    assert not failures

    wait_until(lambda: failures, "the stall")
    assert failures[0].reason == Reason.STALLED


@pytest.mark.parametrize(("folder", "is_alive"), [("cache", True), ("tmp", False)])
def test_a_long_wait_for_a_lock_is_alive_only_if_another_job_may_hold_it(tmp_path, monkeypatch, folder, is_alive):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(entries, "_LOCK_POLL_SECONDS", 0.01)
    monkeypatch.setattr(entries, "_TEMPORARY_LOCK_SECONDS", 0)
    take_alive()

    with ThreadPoolExecutor() as pool, FileLock(tmp_path / folder / ".entry.lock"):
        building = pool.submit(entries.ensure_entry, UPath(tmp_path / folder / "entry"), lambda _: None)
        assert take_alive(wait_seconds=30 if is_alive else 0.2) == is_alive
        assert not building.done()
    building.result()


@pytest.mark.slow
def test_a_rank_reports_each_tensor_that_it_loads_and_each_block_in_both_passes(tmp_path, monkeypatch):
    case, reports = Case(save_tiny_model(tmp_path), random_rows([9, 14])), []
    set_parameter = core_model_loading.set_param_for_module

    def observed(*arguments, **options):
        take_alive()
        set_parameter(*arguments, **options)
        reports.append(take_alive())

    def load_and_step():
        trainer, passes = case.trainer(), []
        first, *_, last = trainer.engine.model.model.layers
        last.register_forward_hook(lambda *_: passes.append(take_alive()))
        first.register_forward_hook(lambda *_: passes.append(take_alive()))
        trainer.step(1)
        return reports, [*passes, take_alive()]

    monkeypatch.setattr(core_model_loading, "set_param_for_module", observed)
    ((loaded, passes),) = run_ranks(1, load_and_step)
    assert loaded[-10:] == [True] * 10
    assert passes == [True, True, True]


@pytest.mark.slow
def test_the_export_check_reports_while_stock_transformers_loads_and_runs(tmp_path, monkeypatch):
    load_stock, log = export.load_stock, tmp_path / "reports"

    def note(*_):
        with log.open("a") as file:
            print(take_alive(), file=file)

    def observed(*arguments, **options):
        take_alive()
        model = load_stock(*arguments, **options)
        note()
        for layer in model.model.layers:
            layer.register_forward_hook(note)
        return model

    monkeypatch.setattr(export, "load_stock", observed)
    TinyJob.create(tmp_path, training={"maxSteps": 1}).train()
    assert log.read_text().split() == ["True"] * 3


def test_a_ranks_reports_reach_its_launcher(tmp_path):
    def report():
        take_alive()
        mailbox = Mailbox(tmp_path)
        threading.Thread(target=rank._forward_liveness, args=(mailbox,), daemon=True).start()
        time.sleep(0.1)
        assert not mailbox.take_alive()
        report_alive()
        wait_until(mailbox.take_alive, "the report")

    run_ranks(1, report)


def test_a_node_learns_that_another_is_alive(monkeypatch):
    monkeypatch.setattr(rendezvous, "_SHARING_SECONDS", 0.01)
    port = free_port()
    loading, waiting = (SimpleNamespace(own_signs_of_life=own, all_signs_of_life=0) for own in (3, 0))
    host, guest = (rendezvous.Rendezvous("127.0.0.1", port, node, 2) for node in range(2))

    with host.sharing_activity(loading), guest.sharing_activity(waiting):
        wait_until(lambda: waiting.all_signs_of_life, "the other node's signs")
        time.sleep(0.1)

    assert waiting.all_signs_of_life == 3
