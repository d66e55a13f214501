"""The labels on a FineTuneJob's pods, Jobs and Service, and on what the commands create."""

from finetune_api import GROUP

JOB_UID = f"{GROUP}/job-uid"
JOB_NAME = f"{GROUP}/job"
"""The job's name, cut to the 63 characters that a label holds. Code selects by JOB_UID, which is unique."""
STAGE = f"{GROUP}/stage"
ATTEMPT = f"{GROUP}/attempt"
POD_INDEX = "batch.kubernetes.io/job-completion-index"
CONTAINER = "trainer"
SWEEP = f"{GROUP}/sweep"
"""On the jobs of a sweep: the name that their manifest gave."""
FILE_ACCESS = f"{GROUP}/file-access"
"""On the pods through which the commands reach files."""
FIRST_OUTPUT_ANNOTATION = f"{GROUP}/first-output"
"""On a job that `--new-output` has given a later output: the one that its manifest names."""
POD_SETTINGS_ANNOTATION = f"{GROUP}/pod-settings"
"""On the CRD, where every user may read it: those of the chart's settings that such a pod needs."""
