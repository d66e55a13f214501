"""The labels on the pods, Jobs and Service of a FineTuneJob."""

from finetune_api import GROUP

JOB_UID = f"{GROUP}/job-uid"
JOB_NAME = f"{GROUP}/job"
"""The job's name, cut to the 63 characters that a label holds. Code selects by JOB_UID, which is unique."""
STAGE = f"{GROUP}/stage"
ATTEMPT = f"{GROUP}/attempt"
POD_INDEX = "batch.kubernetes.io/job-completion-index"
CONTAINER = "trainer"
