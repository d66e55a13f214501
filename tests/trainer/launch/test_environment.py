"""What the ranks' processes are given, and what they can do without."""

import os
import subprocess

import pytest

from finetune_api import __version__
from finetune_api.assignment import Assignment
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.launch.node import rank_environment
from support.records import FACTS, job_spec
from support.runs import TinyJob

BARE_MACHINE = """
import sys
from importlib.metadata import MetadataPathFinder

sys.modules.update(dict.fromkeys(["s3fs", "botocore", "kubernetes", "kopf", "tensorboard"]))
find = MetadataPathFinder().find_distributions
MetadataPathFinder.find_distributions = staticmethod(
    lambda *arguments: (found for found in find(*arguments) if found.name != "finetune-operator")
)
"""


@pytest.mark.parametrize(
    ("vendor", "users", "expected"),
    [
        ("nvidia", {}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
        ("nvidia", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}),
        ("nvidia", {"PYTORCH_CUDA_ALLOC_CONF": ""}, {"PYTORCH_CUDA_ALLOC_CONF": ""}),
        ("amd", {}, {}),
        ("cpu", {}, {}),
    ],
)
def test_nvidia_ranks_get_expandable_segments_unless_the_user_chose(monkeypatch, vendor, users, expected):
    monkeypatch.setattr(os, "environ", users)
    plan = plan_local(job_spec(), FACTS, LocalMachine(), 1).model_copy(update={"vendor": vendor})
    environment = rank_environment(Assignment(name="job", spec=job_spec()), plan)
    assert {name: value for name, value in environment.items() if name.endswith("ALLOC_CONF")} == expected


@pytest.mark.slow
def test_a_source_tree_trains_without_being_installed_and_without_unused_libraries(tmp_path):
    job = TinyJob.create(tmp_path)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(BARE_MACHINE)
    paths = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    subprocess.run(job.command(), env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, check=True)
    assert job.record()["export"]
    assert job.record()["versions"]["finetune-operator"] == __version__
