"""How to find the pods, Jobs and Service of a FineTuneJob."""

from finetune_api import GROUP

JOB_UID = f"{GROUP}/job-uid"
JOB_NAME = f"{GROUP}/job"
"""For people: cut to the 63 characters that a label holds."""
STAGE = f"{GROUP}/stage"
ATTEMPT = f"{GROUP}/attempt"
POD_INDEX = "batch.kubernetes.io/job-completion-index"
CONTAINER = "trainer"
