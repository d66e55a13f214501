"""The log that `logs` shows once a job's pods are gone."""

import pytest

from finetune_client import logs
from finetune_client.files.access import FileAccess
from finetune_trainer.output.log_files import LogPart
from support.fake_cluster import FakeCluster
from support.world import TWO_NODES, World


@pytest.mark.parametrize(
    ("failed", "kept", "rank", "shown"),
    [(1, (0, 1), None, 1), (None, (0, 1), None, 0), (1, (0,), None, 0), (1, (0, 1), 0, 0), (0, (0, 1), 8, 1)],
)
def test_the_kept_log_is_the_failed_nodes_unless_a_rank_is_named(tmp_path, monkeypatch, failed, kept, rank, shown):
    cluster, world = FakeCluster(tmp_path), World(resources=TWO_NODES).prepared()
    cluster.jobs["job"] = job = world.job | {"status": world.status.to_wire()}
    attempt = job["status"]["attempt"]
    if failed is not None:
        attempt["cause"] = {"reason": "Crashed", "message": "It crashed.", "pod": f"{attempt['name']}-{failed}-x7k2p"}
    for node in kept:
        (tmp_path / LogPart(1, node, 0).name).write_text(f"node {node}\n")
    locate = FileAccess.locate
    monkeypatch.setattr(FileAccess, "locate", lambda self, _: locate(self, str(tmp_path)))

    assert list(logs.log_chunks(cluster, "job", follow=False, rank=rank, tail=None)) == [b"node %d\n" % shown]
