"""The spec of a FineTuneJob, one file a subject."""
