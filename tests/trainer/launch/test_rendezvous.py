from concurrent.futures import ThreadPoolExecutor

import pytest
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.launch import rendezvous
from finetune_trainer.launch.rendezvous import Rendezvous
from finetune_trainer.output.ownership import acquire_output
from support.records import job_spec
from support.runs import free_port


def claim(folder):
    return acquire_output(UPath(folder), Assignment(name="job", spec=job_spec()))


def join(port, folder):
    guest = Rendezvous("127.0.0.1", port, 1, 2)
    attempt = guest.join_attempt(UPath(folder))
    guest.wait_for_all_nodes()
    return attempt


def test_a_node_may_start_before_node_0(tmp_path):
    port = free_port()
    with ThreadPoolExecutor() as pool:
        early = pool.submit(join, port, tmp_path)
        with pytest.raises(TimeoutError):
            early.result(0.1)
        host, attempt = Rendezvous("127.0.0.1", port, 0, 2), claim(tmp_path)
        host.announce_attempt(attempt)
        host.wait_for_all_nodes()
        assert early.result(60) == attempt


@pytest.mark.parametrize(("node", "missing"), [(0, "for node 1, 2;"), (1, "for node 0 ")])
def test_the_missing_nodes_are_named(tmp_path, monkeypatch, node, missing):
    monkeypatch.setattr(rendezvous, "ARRIVAL_SECONDS", 0)
    with pytest.raises(JobError, match=missing) as caught:
        Rendezvous("127.0.0.1", free_port(), node, 3).wait_for_all_nodes()
    assert caught.value.reason == Reason.PEER_LOST


def test_a_node_with_a_folder_of_its_own_is_refused_even_if_that_looks_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "ARRIVAL_SECONDS", 0)
    monkeypatch.setattr(rendezvous, "VISIBILITY_SECONDS", 0)
    port = free_port()
    host = Rendezvous("127.0.0.1", port, 0, 2)
    host.announce_attempt(claim(tmp_path / "node-0"))
    with pytest.raises(JobError, match="for node 1"):
        host.wait_for_all_nodes()
    claim(tmp_path / "node-1")
    with pytest.raises(JobError, match="node 1 does not see") as caught:
        join(port, tmp_path / "node-1")
    assert caught.value.reason == Reason.STORAGE_NOT_SHARED
