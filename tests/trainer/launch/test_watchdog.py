import subprocess
import sys
from types import SimpleNamespace

import pytest

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import Mailbox, RankChannel
from finetune_trainer.launch.watchdog import STALL_VARIABLE, Watchdog


@pytest.fixture
def mailbox(tmp_path):
    return Mailbox(tmp_path)


@pytest.fixture
def watchdog(mailbox, monkeypatch):
    monkeypatch.delenv(STALL_VARIABLE, raising=False)
    return Watchdog(mailbox, grace_seconds=120)


@pytest.fixture
def work(watchdog, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("finetune_trainer.base.mailbox.time", clock)

    def begin_and_wait(channels, phase, step, seconds):
        for channel in channels:
            channel.begin(phase, step)
        watchdog.tick(0)
        clock.now += seconds
        watchdog.tick(seconds)

    return begin_and_wait


@pytest.mark.parametrize(("first_step", "limit"), [(1, 600), (500, 5000)])
def test_a_step_may_take_ten_minutes_or_ten_times_the_longest(mailbox, watchdog, work, first_step, limit):
    ranks = [RankChannel(mailbox, 0)]
    work(ranks, "stepping", 1, first_step)
    work(ranks, "stepping", 2, limit - 1)
    assert not watchdog.killed_ranks
    watchdog.tick(2)
    assert watchdog.failure.reason == Reason.STALLED
    assert "stepping at step 2" in watchdog.failure.message


@pytest.mark.parametrize("phase", ["loading", "stepping", "saving", "exporting"])
def test_work_of_unknown_length_stalls_after_ten_idle_minutes(mailbox, watchdog, work, phase):
    work([RankChannel(mailbox, 0)], phase, 1, 599)
    assert not watchdog.killed_ranks
    watchdog.tick(2)
    assert f"while {phase}" in watchdog.failure.message


def minutes_survived(watchdog, each_minute):
    for minute in range(200):
        each_minute()
        watchdog.tick(60)
        if watchdog.killed_ranks:
            return minute
    return 200


def test_work_may_go_on_for_as_long_as_it_reports(mailbox, watchdog):
    RankChannel(mailbox, 0)
    assert minutes_survived(watchdog, mailbox.report_alive) == 200
    assert minutes_survived(watchdog, lambda: None) == 10


def test_a_node_waits_for_as_long_as_another_moves_data(mailbox, watchdog):
    def other_node_moves_data():
        watchdog.all_signs_of_life += 1

    RankChannel(mailbox, 0)
    assert minutes_survived(watchdog, other_node_moves_data) == 200
    assert minutes_survived(watchdog, lambda: None) == 10


def test_a_rank_that_reads_its_files_slowly_has_not_stalled(mailbox, watchdog):
    reader = "import sys\nwhile input(): open('/dev/zero', 'rb').read(2**22); print(flush=True)"
    with subprocess.Popen(
        [sys.executable, "-c", reader], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as rank:

        def read():
            rank.stdin.write(b"more\n")
            rank.stdout.readline()

        RankChannel(mailbox, 0)
        survived = minutes_survived(watchdog, read), minutes_survived(watchdog, lambda: None)
        rank.stdin.write(b"\n")
    assert survived == (200, 10)


@pytest.mark.parametrize(("moving", "blamed"), [([0, 2], 1), ([0, 1, 2], None)])
def test_a_rank_is_blamed_only_when_it_is_behind(mailbox, watchdog, work, moving, blamed):
    ranks = [RankChannel(mailbox, rank) for rank in range(3)]
    work(ranks, "stepping", 1, 1)
    work(ranks, "stepping", 2, 1)
    work([ranks[rank] for rank in moving], "stepping", 3, 601)
    assert watchdog.failure.rank == blamed


def test_a_stop_gets_nearly_the_whole_grace_period(mailbox, watchdog, work):
    ranks = [RankChannel(mailbox, 0)]
    mailbox.request_stop()
    work(ranks, "saving", 1, 110)
    assert not watchdog.killed_ranks
    watchdog.tick(6)
    assert watchdog.killed_ranks
    assert watchdog.failure is None


def test_a_stop_while_loading_does_not_wait(mailbox, watchdog):
    RankChannel(mailbox, 0)
    mailbox.request_stop()
    watchdog.tick(0)
    assert watchdog.killed_ranks


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_limit_is_refused(mailbox, monkeypatch, value):
    monkeypatch.setenv(STALL_VARIABLE, value)
    with pytest.raises(JobError, match=STALL_VARIABLE):
        Watchdog(mailbox, 120)
