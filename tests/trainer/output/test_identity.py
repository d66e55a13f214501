import pytest
from upath import UPath

from finetune_api.errors import HoldsAnotherRun, JobError
from finetune_trainer.launch.failures import describe
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.files import write_durably
from finetune_trainer.output.identity import check_output_and_read_record, is_finished
from support.records import job_spec, run_record, step_metrics, write_run


def test_a_run_that_never_took_a_step_does_not_hold_its_output(tmp_path):
    output = UPath(write_run(tmp_path, run_record(job_spec(training={"maxLength": 65536})), []))
    assert check_output_and_read_record(output, job_spec()) is None


@pytest.mark.parametrize(
    ("present", "merged", "finished"), [("model", False, True), ("model", True, False), ("elsewhere", False, False)]
)
def test_a_missing_export_reopens_a_finished_run(tmp_path, present, merged, finished):
    output, spec = UPath(tmp_path), job_spec(lora={}, output={"uri": "out", "merged": merged})
    write_durably(
        output / "checkpoints/step-00000004-attempt-1/manifest.json", b'{"step": 4, "scaler": {}, "files": {}}'
    )
    record = run_record(export={"model/weights": write_durably(output / present / "weights", b"w")})
    assert is_finished(output, record, spec) == finished


def test_an_output_of_another_run_names_the_commands_that_go_on(tmp_path):
    output = UPath(write_run(tmp_path, run_record(), [step_metrics(1)]))

    with pytest.raises(HoldsAnotherRun, match=r"--new-output.*`kubectl finetune rm 'my runs/a;b'`") as refusal:
        check_output_and_read_record(output, job_spec(training={"seed": 1}, output={"uri": "my runs/a;b/"}))
    assert isinstance(describe(refusal.value, "preparing").to_error(), HoldsAnotherRun)


def test_a_finished_run_holds_its_output_even_if_only_its_record_is_left(tmp_path):
    output, spec = UPath(write_run(tmp_path, run_record(export={}), [])), job_spec()

    with pytest.raises(JobError, match=r"the last checkpoint is gone.*kubectl finetune rm out") as refusal:
        is_finished(output, check_output_and_read_record(output, spec), spec)
    assert not isinstance(refusal.value, HoldsAnotherRun)


@pytest.mark.parametrize("name", ["model", "merged"])
def test_no_folder_of_another_step_is_published_in_a_finished_output(tmp_path, name):
    export = {"model/weights": write_durably(UPath(tmp_path) / "model/weights", b"step 4")}
    attempt = OutputAttempt(UPath(write_run(tmp_path, run_record(export=export), [])), 1)
    write_durably(attempt.holder_path, b"")
    folder = ExportFolder(attempt, name, step=3)
    folder.write("weights", b"step 3")

    with pytest.raises(JobError, match="finished with step 4"):
        folder.publish(name, export)
    assert [file.read_bytes() for file in tmp_path.glob("m*/weights")] == [b"step 4"]
