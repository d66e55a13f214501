"""What commands print about the results of jobs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from finetune_cli.output import print_table

if TYPE_CHECKING:
    from finetune_api.facts import Facts
    from finetune_api.progress import StepProgress
    from finetune_api.publishing import Published
    from finetune_api.spec.job import FineTuneJobSpec
    from finetune_client import Job


def print_jobs(jobs: Sequence["Job"]) -> None:
    """Prints a table from the jobs' status. A job that has no verdict shows its message instead."""
    rows = [["JOB", "SUBMITTER", "PHASE", "STEPS", "VERDICT"]]
    for job in jobs:
        status = job.status
        rows.append(
            [job.name, status.submitter or "-", job.phase, status.summary.step or "-", job.summary()["verdict"]]
        )
    print_table(rows)


def result_fields(
    spec: "FineTuneJobSpec",
    progress: "StepProgress | None",
    facts: "Facts | None",
    published: Sequence["Published"] = (),
) -> dict[str, object]:
    """Returns the verdict and the addresses of the job's results. A value is None where the job has no such thing."""
    from finetune_api.verdict import ending_summary, verdict

    output = spec.output.uri.rstrip("/")
    return {
        "Verdict": progress and verdict(progress, facts),
        "Ending": progress and ending_summary(progress),
        "Model": None if spec.training.only_evaluates else f"{output}/model",
        "Published": ", ".join(entry.described for entry in published) or None,
        "Predictions": f"{output}/predictions.jsonl" if progress and progress.score else None,
        "Samples": f"{output}/samples.jsonl" if spec.training.answers_per_prompt else None,
        "Report": f"{output}/report.html",
    }
