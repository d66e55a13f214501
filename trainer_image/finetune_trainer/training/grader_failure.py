"""Tells the user how to go on after the graders have failed, without losing the steps that were trained."""

from upath import UPath

from finetune_api.errors import JobError
from finetune_trainer.output.checkpoints.catalog import committed_checkpoints

_NEW_RUN = (
    "A change to the code, the rows or the graders (other than timeoutSeconds) makes a new run, with a new output.uri."
)


def add_grader_advice(error: JobError, uri: str, output: UPath, total_steps: int) -> JobError:
    advice = "Fix the cause and run the job again."
    if checkpoints := committed_checkpoints(output):
        uri, newest = uri.rstrip("/"), checkpoints[0]
        left = total_steps - newest.step
        advice += (
            f" It resumes from step {newest.step:,} of {total_steps:,}. {_NEW_RUN} To keep the training in that run, "
            f"set model.uri to {uri}/{newest.path} and training.maxSteps to {left}."
        )
        if not left:
            advice += f" That only scores the model, and `finetune export {uri} --to DIR` writes it."
    return JobError(error.reason, f"{error.message.rstrip('.')}. {advice}", error.field)
