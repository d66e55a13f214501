"""The control loop: the work queue, the reconciler, the progress poller, and the operator's own metrics."""
