"""FP8 in models whose layers are too narrow for a job to use it."""

from dataclasses import replace
from unittest import mock

from finetune_trainer.training import engine


def in_every_layer():
    build_model = engine.build_model
    return mock.patch.object(
        engine, "build_model", lambda *inputs: build_model(*inputs[:-1], replace(inputs[-1], fp8_min_width=0))
    )
