"""A finished output with made-up files, for tests of publishing that train nothing."""

import hashlib
import random

import pytest
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.progress import Progress, StepProgress
from finetune_trainer.output.files import Digest, write_durably
from support.records import run_record


def model_files(seed=0, size=3000):
    weights = random.Random(seed).randbytes(size)
    shared = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', "additional_chat_templates/tools.jinja": b"t"}
    return shared | {"README.md": b"# Card", "model.safetensors": weights}


def finished_output(output, files=None, *, loss_after=1.0, **fields):
    """`files` go into model/. The held-out loss was 2 before training."""
    output, export = UPath(output), {}
    for name, content in (model_files() if files is None else files).items():
        write_durably(output / "model" / name, content)
        export[f"model/{name}"] = Digest(size=len(content), sha256=hashlib.sha256(content).hexdigest())
    progress = StepProgress(step=4, total_steps=4, eval_loss_before=2.0, eval_loss=loss_after)
    record = run_record(**{"export": export, "final": Progress(progress=progress)} | fields)
    write_durably(output / "run.json", record.to_bytes())
    return output


def in_image(files):
    return {f"models/{name}": content for name, content in files.items()}


def refusal(call, *arguments, **options):
    """Returns the error's reason and message as one line."""
    with pytest.raises(JobError) as raised:
        call(*arguments, **options)
    return f"{raised.value.reason}: {raised.value.message}"
