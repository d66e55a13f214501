"""samples.jsonl beside a user's files, and on S3."""

import shutil

import pytest

from finetune_api.errors import JobError
from finetune_trainer.output.samples import SampleLine, _shown
from support.commands import finetune
from support.data import DataJob, jsonl, pairs
from support.records import run_record, write_run
from support.reinforcement import grpo_job, samples_by_step
from support.runs import Killed, kill_at

SAMPLE = SampleLine(
    step=1,
    file="rows.jsonl",
    line=1,
    prompt_ids=[1],
    answer_ids=[2],
    prompt="Why?",
    answer="A wrong answer.",
    reward=0,
    advantage=0,
    scores={},
    truncated=False,
)
SAMPLED = SAMPLE.model_dump_json() + "\n"


def test_a_run_on_s3_resumes_with_each_step_once_and_can_be_removed(tmp_path, s3, s3_server):
    local = grpo_job(tmp_path, training={"maxSteps": 4}, checkpoint={"everySteps": 2})
    local.train()
    job = local.variant("on-s3", output={"uri": s3})
    with pytest.raises(Killed):
        job.train(before=kill_at(4))

    job.train()

    assert s3_server.files.cat(f"{s3}/samples.jsonl") == (local.output / "samples.jsonl").read_bytes()
    assert finetune("rm", s3, "--yes").code == 0
    assert not s3_server.files.exists(f"{s3}/samples.jsonl")


def test_another_runs_samples_are_not_overwritten(tmp_path):
    job = grpo_job(tmp_path)
    job.output.mkdir()
    (job.output / "samples.jsonl").write_text(SAMPLED)

    job.train()

    assert [file.read_text() for file in job.output.glob("replaced/*/samples.jsonl")] == [SAMPLED]
    assert len(samples_by_step(job)) == 2


def test_rm_keeps_samples_in_the_output_of_a_run_that_samples_none(tmp_path):
    write_run(tmp_path / "out", run_record(), [])
    (tmp_path / "out/samples.jsonl").write_text(SAMPLED)

    assert finetune("rm", tmp_path / "out", "--yes").code == 0
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["samples.jsonl"]


def test_a_dataset_in_the_place_of_the_samples_is_refused(tmp_path):
    job = grpo_job(tmp_path, dataset={"uri": "job-output/samples.jsonl"})
    job.output.mkdir()
    shutil.copy(tmp_path / "rows.jsonl", job.output / "samples.jsonl")

    with pytest.raises(JobError, match="lies where this job writes its sampled answers"):
        job.planned()


@pytest.mark.parametrize(("content", "rows"), [(SAMPLED, 3), (jsonl([{"prompt": "Mine?", "completion": "Yes."}]), 4)])
def test_a_folder_of_data_gives_a_users_samples_but_not_a_runs(tmp_path, content, rows):
    job, folder = DataJob(tmp_path), tmp_path / "data"
    write_run(folder, run_record(), [])
    (folder / "rows.jsonl").write_text(jsonl(pairs(3)))
    (folder / "samples.jsonl").write_text(content)

    assert job.prepare(None, "data").facts.data.rows == rows


def test_the_report_shows_a_prompt_with_an_image_as_text():
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]

    assert _shown([SAMPLE.model_copy(update={"prompt": prompt})]).prompt == "user: [image] Why?"
