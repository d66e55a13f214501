"""Reads from Kueue's Workload why its Job is suspended."""

from finetune_operator.inputs.records import Body

_TIME_LIMIT = "maximum execution time"


def waiting_message(workload: Body) -> str | None:
    """Returns Kueue's explanation of the wait, or None for a Workload that is admitted or not yet processed."""
    status = workload.get("status") or {}
    evicted = _condition_message(status, "Evicted", "True")
    if workload["spec"].get("active") is False:
        return _deactivated(workload["metadata"]["name"], evicted or "The workload is deactivated")
    if evicted and (requeue_at := (status.get("requeueState") or {}).get("requeueAt")):
        return f"{evicted}. It queues again at {requeue_at}."
    if _condition_message(status, "QuotaReserved", "True") and not evicted:
        checks = [check for check in status.get("admissionChecks") or () if check["state"] != "Ready"]
        states = [f"{check['name']} is {check['state']} ({check.get('message') or 'no message'})" for check in checks]
        return f"Quota is reserved, and the admission check {' and '.join(states)}." if states else None
    reasons = dict.fromkeys(filter(None, (evicted, _condition_message(status, "QuotaReserved", "False"))))
    return f"{'; '.join(reasons)}." if reasons else None


def _condition_message(status: Body, kind: str, value: str) -> str | None:
    """Returns the message or reason of the condition with this type and status, without its full stop."""
    for condition in status.get("conditions") or ():
        if (condition["type"], condition["status"]) == (kind, value):
            text: str = condition.get("message") or condition.get("reason") or ""
            return text.rstrip(".")
    return None


def _deactivated(name: str, why: str) -> str:
    # A Workload remembers the time that it has used, so Kueue would deactivate it again at once.
    if _TIME_LIMIT in why:
        return f"{why}. To continue with a new time limit, suspend and resume the job."
    return f"{why}. To continue, set spec.active of the Workload {name} to true."
