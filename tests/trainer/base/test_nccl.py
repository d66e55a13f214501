"""Reading NCCL's log. The lines follow the format strings in the sources of NCCL and aws-ofi-nccl."""

import os
import resource

import pytest

from finetune_api.outcome import Failure, Outcome
from finetune_trainer.base import nccl
from finetune_trainer.launch.node import with_memlock_advice

NVLINK = "MNNVL 1 cliqueId 7ffe cliqueSize 8 cliqueRank 0 nvlDomainSize 8"
OVER_IB = "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA"


def log_of(*lines):
    return "".join(f"pod-0:7:7 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("lines", "transport"),
    [
        (["NET/IB : No device found.", "Using network Socket"], "Socket"),
        (["Using network IB", OVER_IB], "IB"),
        (
            ["NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)", "Using network Libfabric"],
            "Libfabric",
        ),
        (["NET/OFI Selected provider is tcp, fabric is x (found 1 nics)", "Using network AWS Libfabric"], "Socket"),
        (["Using network Socket", NVLINK], "NVLink"),
        (["Using network IB", NVLINK, OVER_IB], "IB"),
        (["Bootstrap: Using eth0"], None),
    ],
)
def test_the_transport_is_read_from_this_ranks_log(tmp_path, monkeypatch, lines, transport):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    for name, value in nccl.logging_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    (tmp_path / f"nccl.{os.getpid()}.log").write_text(log_of(*lines) + "pod-0:7:7 [0] net.cc:1 NCCL WARN broken\n")

    assert nccl.own_transport() == transport
    assert nccl.logged_warnings(tmp_path) == ["pod-0:7:7 [0] net.cc:1 NCCL WARN broken"]


def test_a_user_who_asks_for_nccls_log_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "info")

    assert (nccl.logging_environment(tmp_path), nccl.own_transport()) == ({}, None)


@pytest.mark.parametrize(
    ("network", "limit", "advised"),
    [("rdma", 2**23, True), ("rdma", resource.RLIM_INFINITY, False), ("tcp", 2**23, False)],
)
def test_a_crash_under_a_low_memlock_limit_names_the_remedy(monkeypatch, network, limit, advised):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    crash = Outcome(result="failed", failure=Failure(reason="Crashed", message="ncclSystemError"))

    assert ("LimitMEMLOCK=infinity" in with_memlock_advice(crash, network).failure.message) == advised
