"""What is missing is named in the status, and no trainer pod starts."""

import pytest

from support.workspace import condition

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(("section", "reason"), [("dataset", "DatasetNotFound"), ("model", "ModelNotFound")])
def test_a_missing_file_fails_the_job(workspace, section, reason):
    workspace.submit("job", **{section: {"uri": "pvc://work/absent"}})
    failed = condition(workspace.wait_phase("job", "Failed"), "Failed")

    assert (failed["status"], failed["reason"]) == ("True", reason)
    assert "absent" in failed["message"]
    assert workspace.list("pods"), "the prepare pod stays, for its log"
    assert not workspace.trainer_pods()


def test_a_job_waits_for_its_claim_and_starts_when_it_appears(workspace):
    workspace.submit("job", dataset={"uri": "pvc://late/rows.jsonl"})
    status = workspace.wait("job", lambda status: condition(status, "Planned"), "a Planned condition")
    planned = condition(status, "Planned")

    assert (status["phase"], planned["status"], planned["reason"]) == ("Pending", "False", "ClaimNotFound")
    assert "late" in planned["message"]
    assert not workspace.list("jobs,pods")

    workspace.add_claim("late")
    workspace.wait_phase("job", "Preparing")
