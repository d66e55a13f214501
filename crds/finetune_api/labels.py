"""The labels on a FineTuneJob's pods, Jobs and Service, and on what the commands create."""

from finetune_api import GROUP

JOB_UID = f"{GROUP}/job-uid"
JOB_NAME = f"{GROUP}/job"
"""The job's name, truncated to a label's 63 characters. Code selects by JOB_UID, which is unique."""
STAGE = f"{GROUP}/stage"
ATTEMPT = f"{GROUP}/attempt"
POD_INDEX = "batch.kubernetes.io/job-completion-index"
CONTAINER = "trainer"
SWEEP = f"{GROUP}/sweep"
"""The label on each job of a sweep. Its value is the job name in the sweep's manifest."""
FILE_ACCESS = f"{GROUP}/file-access"
"""The label on the short-lived pods through which CLI commands reach files."""
FIRST_OUTPUT_ANNOTATION = f"{GROUP}/first-output"
"""The annotation on a job that `--new-output` has moved. It holds the output URI that the manifest names."""
SUBMITTER_ANNOTATION = f"{GROUP}/submitter"
"""The annotation that names who created a job. Read status.submitter instead, which holds only a checked name."""
PUBLISH_ANNOTATION = f"{GROUP}/publish"
"""A new value in this annotation of a job tries again the addresses that it could not publish to."""
OVERWRITE_ANNOTATION = f"{GROUP}/overwrite"
"""The annotation of a job that lists, with spaces between them, the addresses that its result may replace."""
POD_SETTINGS_ANNOTATION = f"{GROUP}/pod-settings"
"""The annotation that holds the chart settings which file-access pods need.

It is on the CRD, because every user may read that.
"""
