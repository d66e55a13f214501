"""What a running job shows: progress, metrics, logs and trackers."""
