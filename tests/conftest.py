"""Settings for every test, made before any library reads them."""

import os
import sys

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A command that meets a claim turns to the cluster, which must never be the developer's own.
os.environ["KUBECONFIG"] = "no-kubeconfig"
os.environ.pop("KUBERNETES_SERVICE_HOST", None)
os.environ["USE_HUB_KERNELS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
# Ranks are forked from the test process, which neither a thread pool nor an initialised GPU would survive.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import pytest
from hypothesis import settings

from finetune_api.process import prepare_process
from support.passed_checks import PassedChecks
from support.registry import registry, registry_server  # noqa: F401
from support.s3 import s3, s3_server  # noqa: F401

prepare_process()
if sys.platform == "linux":
    # gloo's thread spins on a lock whose holder it has just preempted, which with more ranks than cores takes a fifth
    # of their time. Under this policy, which child processes inherit, a thread that wakes preempts no other.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

ON_STANDIN = "cuda_standin" in sys.modules
"""Whether hack/standin.sh has started this process. The tests in cuda/ need its packages even to be imported."""
collect_ignore = [] if ON_STANDIN else ["cuda"]


def pytest_configure(config):
    """With a GPU in sight, a backward pass in this process starts threads after which no forked rank may run one.

    So only the GPU tests see the cards, and they compute nothing in this process.
    """
    if "gpu" not in config.option.markexpr.replace("not gpu", ""):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish(session):
    if startup := sys.modules.get("finetune_trainer.checks.startup"):
        session.config.pluginmanager.register(PassedChecks(startup))


@pytest.fixture
def forked_ranks():
    """For a test that trains with `finetune run` in this process."""
    from support.forked_runs import forking_ranks  # It imports torch.

    with forking_ranks():
        yield


@pytest.fixture(autouse=ON_STANDIN)
def attention_checked_in_process(monkeypatch):
    """Starting the check's own process would be most of a test's time. Tests that run a command still start it."""
    monkeypatch.setattr(
        "finetune_trainer.checks.kernel_choice.run_in_own_process", lambda check, kernel: check.run(kernel)
    )
