"""`--set` and `--sweep` as users type them."""

import pytest

from finetune_api.errors import JobError
from finetune_api.manifest import to_manifest
from finetune_api.overrides import overridden, parse_override, parse_sweep
from finetune_client.manifest_checks import check_job_conflicts
from finetune_client.sweeps import swept


def job(name="a", **sections):
    spec = {"model": {"uri": "hf://a/b"}, "dataset": {"mix": [{"uri": "s3://x"}]}, "output": {"uri": f"s3://o/{name}/"}}
    document = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}}
    return document | {"spec": spec | sections}


def spec_with(*settings, **sections):
    return to_manifest(overridden(job(**sections), [parse_override(setting) for setting in settings])).spec


def test_a_value_gets_its_fields_type():
    spec = spec_with(
        "training.learningRate=2e-5",
        "spec.training.maxSteps=1e3",
        "model.revision=0123",
        "dataset.mix[0].system=Say: a=b, #1",
        "dataset.mix.0.repeat=2",
        "lora.targetModules=[q_proj, v_proj]",
        "pod.labels.example.com/team=007",
        "resources.gpus=auto",
        "suspend=true",
    )

    assert (spec.training.learning_rate, spec.training.max_steps, spec.model.revision) == (2e-5, 1000, "0123")
    assert (spec.dataset.mix[0].system, spec.dataset.mix[0].repeat) == ("Say: a=b, #1", 2)
    assert (spec.lora.target_modules, spec.pod.labels) == (["q_proj", "v_proj"], {"example.com/team": "007"})
    assert spec.suspend


def test_null_removes_a_field_and_makes_no_section():
    assert spec_with("lora=null", lora={"rank": 4}).lora is None
    assert spec_with("lora.rank=null").lora is None
    assert spec_with("training.epochs=null", "training.maxSteps=3", training={"epochs": 2}).training.max_steps == 3


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("training.learning_rate=1", "did you mean learningRate"),
        ("learningRate=1", "did you mean spec.training.learningRate"),
        ("training.epochs", "is not path=value"),
        ("training.epochs=", "empty value"),
        ("training.epochs=two", "must be a valid number"),
        ("training.epochs.x=1", "has no fields"),
        ("dataset.mix[3].repeat=1", "the list has 1 item"),
        ("lora.targetModules=[a", "not a YAML value"),
        ("output.select=best", "need held-out rows"),
    ],
)
def test_a_mistake_is_named(setting, complaint):
    with pytest.raises(JobError, match=complaint):
        spec_with(setting)


def sweep(jobs, *settings):
    return [to_manifest(document) for document in swept(list(map(to_manifest, jobs)), list(map(parse_sweep, settings)))]


def test_a_sweep_gives_each_combination_a_name_and_an_output():
    jobs = sweep([job()], "training.learningRate=1e-4, 0.001", "lora.targetModules=[q,v],[k]")

    assert [one.name for one in jobs] == ["a-1e-4-q-v", "a-1e-4-k", "a-0-001-q-v", "a-0-001-k"]
    assert (jobs[2].spec.training.learning_rate, jobs[2].spec.lora.target_modules) == (0.001, ["q", "v"])
    assert jobs[1].spec.output.uri == "s3://o/a/a-1e-4-k"
    assert jobs[1].document["metadata"]["labels"] == {"finetune.dev/sweep": "a"}
    assert [one.name for one in sweep([job()], "model.uri=hf://a/B,hf://a/b")] == ["a-1", "a-2"]


def test_each_value_gets_a_chain_of_its_own():
    jobs = sweep([job(), job("b", model={"uri": "job://a"})], "training.seed=1,2")
    assert {one.name: one.spec.model.parent_job for one in jobs} == {
        "a-1": None,
        "b-1": "a-1",
        "a-2": None,
        "b-2": "a-2",
    }


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["training.learningRate=1e-3,0.001"], "twice"),
        (["training.seed=1,,2"], "empty value"),
        (["training.seed=1", "training.seed=2"], "swept twice"),
        ([f"training.{name}=1,2,3,4,5,6,7" for name in ("seed", "epochs", "batchSize")], "343 jobs"),
    ],
)
def test_a_bad_sweep_is_refused(settings, complaint):
    with pytest.raises(JobError, match=complaint):
        sweep([job()], *settings)


@pytest.mark.parametrize(
    ("jobs", "complaint"),
    [
        ([job(model={"uri": "job://b"}), job("b", model={"uri": "job://a"})], "loop: a -> b -> a"),
        ([job(), job()], "two jobs are named a"),
        ([job(), job("b", output={"uri": "s3://o/a"})], "both write to s3://o/a"),
    ],
)
def test_jobs_that_cannot_run_together_are_refused(jobs, complaint):
    with pytest.raises(JobError, match=complaint):
        check_job_conflicts([to_manifest(document) for document in jobs])


def test_a_sweep_of_too_many_values_is_refused_before_any_is_read():
    with pytest.raises(JobError, match="would make 15,000 jobs"):
        parse_sweep("training.seed=" + ",".join(["]["] * 15_000))
