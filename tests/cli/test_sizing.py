"""`finetune plan --read-data`, and what `plan`, `check` and `run` refuse before anything is trained."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import yaml

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.launch.stages import prepare_stage
from support.commands import finetune
from support.placement import gpu_nodes
from support.runs import TinyJob
from support.world import World

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizing")
    (folder / "nodes.yaml").write_text(yaml.safe_dump_all(gpu_nodes("H100", 2)))
    return TinyJob.create(folder, checkpoint={"everySteps": 1})


def plan(job, *options):
    return finetune("plan", "-f", job.manifest, "--nodes", job.manifest.parent / "nodes.yaml", *options)


def prepared(job):
    spec = load_manifest(job.manifest).spec
    return spec, prepare_stage(Assignment(name="job", spec=spec)).facts


def with_free_space(monkeypatch, free, total=2**40):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free, total=total))


@pytest.mark.parametrize("sections", [{}, {"lora": {"targetModules": ["q_proj"]}}])
def test_with_the_data_read_the_plan_is_the_operators(job, sections):
    job = job.variant(f"read-{len(sections)}", **sections)
    spec, facts = prepared(job)
    world = World(**spec.to_wire() | {"output": {"uri": "pvc://work/out"}}).prepared(facts)
    planned = json.loads(plan(job, "--read-data", "-o", "json").out)

    assert planned == world.status.plan.to_wire() != json.loads(plan(job, "-o", "json").out)
    assert "in 4 steps" in planned["estimate"]["basis"]


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"lora": {"targetModules": [r".*\.(q|v)_proj"]}}, "patterns are not accepted"),
        ({"lora": {"targetModules": ["all-linear"]}}, "leave the field out"),
        ({"model": {"chatTemplate": "vicuna"}}, "give alpaca or chatml, the address"),
        ({"dataset": {"split": "train[:0.5%]"}}, "is not a valid slice"),
    ],
)
def test_a_pattern_an_unknown_template_or_a_bad_slice_is_refused_by_each_command(job, sections, said):
    job = job.variant("refused", **sections)
    for result in (plan(job), finetune("check", "-f", job.manifest)):
        assert (result.code, said in result.err) == (2, True)
    assert said in prepare_stage(Assignment(name="job", spec=load_manifest(job.manifest).spec)).failure.message


def test_check_refuses_a_name_that_no_layer_has(job):
    result = finetune("check", "-f", job.variant("misspelt", lora={"targetModules": ["qproj"]}).manifest)

    assert (result.code, "is named 'qproj'; choose from q_proj" in result.err) == (2, True)


def test_run_refuses_a_volume_that_is_too_small_before_it_trains(job, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    with_free_space(monkeypatch, 10_000)
    result = finetune("run", "-f", job.manifest)

    assert (result.code, (job.output / "run.json").exists()) == (2, False)
    assert "DiskFull: spec.output.uri: the output needs" in result.err
    assert "up to 3 checkpoints" in result.err
    assert "Output needs:" in plan(job).out


@pytest.mark.parametrize(("free", "total", "expected"), [(2**63, 2**63, 2**53), (0, 0, None)])
def test_a_volume_without_a_real_size_is_no_obstacle(job, monkeypatch, free, total, expected):
    with_free_space(monkeypatch, free, total)
    output = prepared(job)[1].output

    assert (output and output.free_bytes) == expected


@pytest.mark.parametrize("sections", [{}, {"lora": {"targetModules": ["q_proj"], "rank": 512}}])
def test_the_planned_size_is_just_under_that_of_real_checkpoints_which_a_resume_counts_as_its_own(job, sections):
    job = job.variant(f"resumed-{len(sections)}", **sections)
    job.train(1, lambda phase, step, channel: step == 2 and channel.request_stop())
    spec, facts = prepared(job)
    planned = plan_local(spec, facts, LocalMachine()).storage.checkpoint_bytes

    assert (facts.output.checkpoints, facts.output.steps_left) == (2, 2)
    assert 0.8 < 2 * planned / facts.output.checkpoint_bytes <= 1
