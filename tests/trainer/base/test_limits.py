import os

import pytest

from finetune_trainer.base.limits import memory_limit, out_of_memory_kills, threads_per_rank


def cgroup(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "ranks", "threads"),
    [
        ({}, 8, 8),
        ({"cpu.max": "max 100000"}, 1, 64),
        ({"cpu.max": "800000 100000"}, 2, 4),
        ({"cpu.max": "50000 100000"}, 2, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1, 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 1, 3),
    ],
)
def test_threads_follow_the_containers_limit_and_not_the_hosts_cores(tmp_path, monkeypatch, files, ranks, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert threads_per_rank(ranks, cgroup(tmp_path, files)) == threads


@pytest.mark.parametrize(
    ("files", "limit", "kills"),
    [
        ({"memory.max": "max", "memory.events": "oom 3\noom_kill 2\n"}, None, 2),
        ({"memory.max": "1024"}, 1024, 0),
        ({"memory/memory.limit_in_bytes": str(2**63 - 4096), "memory/memory.oom_control": "oom_kill 1"}, None, 1),
    ],
)
def test_memory_is_read_from_either_cgroup_version(tmp_path, files, limit, kills):
    folder = cgroup(tmp_path, files)
    assert (memory_limit(folder), out_of_memory_kills(folder)) == (limit, kills)
