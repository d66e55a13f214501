"""The spec of a FineTuneJob, with one file for each subject."""
