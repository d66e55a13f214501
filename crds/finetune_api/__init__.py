"""The types that the operator, the trainer and the CLI exchange: spec, status, plan, facts, progress and outcome."""

GROUP = "finetune.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "FineTuneJob"
PLURAL = "finetunejobs"
