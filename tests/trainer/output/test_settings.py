"""Which settings a resume compares and the cache keys hold, also when a later version adds fields."""

from types import SimpleNamespace
from typing import Annotated

import pytest
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.spec.fields import Affects, Edit
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import DatasetSpec, ModelSpec
from finetune_trainer.data.prepared import StartingAdapter
from finetune_trainer.data.sources.model_identity import KnownFile
from finetune_trainer.output.identity import check_output_and_read_record
from finetune_trainer.preparation.example_cache import ExampleCache
from finetune_trainer.preparation.records import preparation_path
from finetune_trainer.training.scoring_passes import scores_key
from support.records import job_spec, run_record, step_metrics, write_run


class LaterModel(ModelSpec):
    pruning: Annotated[str, Edit.NEVER, Affects.RESULT] = "none"


class LaterDataset(DatasetSpec):
    language: Annotated[str, Edit.NEVER, Affects.TOKENS] = "any"


class LaterSpec(FineTuneJobSpec):
    model: LaterModel
    dataset: LaterDataset


def later_spec(section="model", **fields):
    wire = job_spec().to_wire()
    wire[section] |= fields
    return LaterSpec.model_validate(wire)


def stored(folder, spec):
    return UPath(write_run(folder, run_record(spec), [step_metrics(1)]))


def keys(spec):
    base = UPath(__file__).parent / "format_1/base"
    no_files = SimpleNamespace(train=[], eval=[], tokenizing_files=(None, []), path=base)
    assignment = Assignment(name="job", owner="uid", spec=spec)
    cache = ExampleCache(assignment, model=no_files, objective=None)
    return preparation_path(assignment).stem, cache.inputs_hashes(no_files)[0]


def test_a_resume_notices_a_setting_that_the_stored_run_did_not_have(tmp_path):
    output = stored(tmp_path, job_spec())

    assert check_output_and_read_record(output, later_spec())
    with pytest.raises(JobError, match=r"model\.pruning none, not half"):
        check_output_and_read_record(output, later_spec(pruning="half"))


def test_a_resume_refuses_a_stored_setting_that_it_does_not_know(tmp_path):
    record = run_record()
    record.spec["training"]["beta"] = 0.5

    with pytest.raises(JobError, match=r"training\.beta that this version"):
        check_output_and_read_record(UPath(write_run(tmp_path, record, [step_metrics(1)])), job_spec())


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"uri": "pvc://moved/model", "revision": "v2", "trustRemoteCode": True}},
        {"dataset": {"uri": "s3://moved/rows", "maxBadRows": 3}},
        {"training": {"epochs": 1, "batchSize": 32}},
        {"runtime": {"precision": "fp32"}, "checkpoint": {"keep": 5}, "output": {"uri": "out", "merged": True}},
    ],
)
def test_settings_that_do_not_affect_the_result_may_differ_on_a_resume(tmp_path, sections):
    assert check_output_and_read_record(stored(tmp_path, job_spec()), job_spec(**sections))


def test_a_new_field_changes_the_keys_only_when_it_is_set_and_affects_the_tokens():
    assert keys(later_spec()) == keys(later_spec(pruning="half")) == keys(job_spec())
    assert set(keys(later_spec("dataset", language="fi"))).isdisjoint(keys(job_spec()))


def test_the_references_key_follows_every_field_and_file_that_it_may_depend_on():
    def key(spec, precision="fp32", weights="a", **changes):
        files = {"model.safetensors": KnownFile(stamp="", sha256=weights)}
        fields = {"adapter": None, "vocabulary_size": None, "new_token_ids": [], "data_hash": "rows"}
        prepared = SimpleNamespace(base_files=files, **fields | {"inputs_hash": keys(spec)[1]} | changes)
        return scores_key(spec, prepared, precision)

    different = [
        key(later_spec()),
        key(later_spec(pruning="half")),
        key(later_spec("dataset", language="fi")),
        key(job_spec()),
        key(job_spec(lora={})),
        key(job_spec(lora={}, model={"uri": "hf://owner/base", "quantization": "nf4"})),
        key(job_spec(), precision="bf16"),
        key(job_spec(), weights="b"),
        key(job_spec(), inputs_hash="of another tokenizer"),
        key(job_spec(), adapter=StartingAdapter(folder="out/base/one", hash="weights")),
        key(job_spec(), adapter=StartingAdapter(folder="out/base/with-another-config", hash="weights")),
    ]
    assert len(set(different)) == len(different)
    assert key(job_spec(model={"uri": "moved"}, checkpoint={"keep": 5}, resources={"gpus": 2})) == key(job_spec())


def test_stored_scores_keep_their_key_whether_whole_epochs_are_written_as_2_or_2_0():
    fields = {"adapter": None, "vocabulary_size": None, "new_token_ids": [], "data_hash": "rows", "inputs_hash": "a"}
    prepared = SimpleNamespace(base_files={"model.safetensors": KnownFile(stamp="", sha256="a")}, **fields)

    for epochs in (2, 2.0):
        spec = job_spec(lora={}, training={"objective": "dpo", "epochs": epochs}).resolved()
        assert scores_key(spec, prepared, "fp32") == "190ebcef31ba42e5cdc1551eb2352232"


def test_preparation_records_keep_the_names_under_which_they_were_stored():
    detailed = job_spec(
        model={"uri": "hf://a/b", "revision": "v2", "chatTemplate": "t"},
        dataset={"uri": "rows", "columns": {"text": "body"}, "evalFraction": 0.1},
        training={"seed": 3, "maxLength": 64, "objective": "masked-lm"},
    )

    assert keys(job_spec())[0] == "2a24e2d5ef042dc49c194e425498c1bb"
    assert keys(detailed)[0] == "379e3e9eaaacab2a5d70167ce7ee38f2"
