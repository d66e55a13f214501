"""The types that the operator, the trainer and the CLI exchange: spec, status, plan, facts, progress and outcome."""

__version__ = "0.2.0"
"""The version of the project. It is stated here too, because the trainer may run without being installed."""

GROUP = "finetune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "FineTuneJob"
PLURAL = "finetunejobs"
