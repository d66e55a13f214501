"""The examples, and the manifest in the manual, on a real cluster."""

import json

import pytest
import yaml

from finetune_api.spec.job import FineTuneJobSpec
from support.cluster import REPO, setting
from support.workspace import CLAIM

pytestmark = pytest.mark.e2e

EXAMPLES = REPO / "examples"


@pytest.mark.parametrize("example", sorted(str(path.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("*.yaml")))
def test_the_example_is_accepted(cluster, example):
    result = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-o", "json", "-f", EXAMPLES / example)

    stored = json.loads(result.stdout)
    (job,) = [item for item in stored.get("items", [stored]) if item["kind"] == "FineTuneJob"]
    FineTuneJobSpec.model_validate(job["spec"])


def test_the_manuals_helper_pod_checks_data_on_a_claim(workspace):
    section = (REPO / "docs/install.md").read_text().partition("## Files on a claim")[2]
    pod = yaml.safe_load(section.partition("<<END\n")[2].partition("\nEND\n")[0])
    pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = CLAIM
    pod["spec"]["containers"][0]["image"] = setting("TRAINER_IMAGE")
    workspace.kubectl("apply", "-f", "-", stdin=json.dumps(pod))
    workspace.kubectl("wait", "--for=condition=Ready", "pod/files", "--timeout=240s")
    workspace.submit("job", suspend=True)
    manifest = workspace.kubectl("get", "ftj", "job", "-o", "yaml").stdout

    check = "finetune", "check", "-f", "-", "--mount", f"{CLAIM}=/claim", "-o", "json"
    report = json.loads(workspace.kubectl("exec", "-i", "files", "--", *check, stdin=manifest).stdout)

    assert report["rows"] == len((workspace.path / "rows.jsonl").read_text().splitlines())
    workspace.kubectl("delete", "pod", "files", "--now")
