"""What the chart renders."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client import REGISTRY

import finetune_operator.controller.monitoring  # noqa: F401  # registers the metrics
from finetune_api.progress import RuntimeReport
from finetune_operator.inputs.settings import Settings
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.server import _ProgressCollector
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics
from support.cluster import CHART
from support.world import World

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm, which `make test-fast` provides")


def helm_template(*settings, values=os.devnull):
    command = ["helm", "template", "ft", CHART, "--namespace=system", "--kube-version=1.34.0", f"--values={values}"]
    return subprocess.run([*command, *(f"--set={value}" for value in settings)], capture_output=True, text=True)


def render(*settings, **options):
    result = helm_template(*settings, **options)
    assert result.returncode == 0, result.stderr
    objects = {}
    for body in filter(None, yaml.load_all(result.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader))):
        objects.setdefault(body["kind"], []).append(body)
    return objects


def settings_in(objects):
    return Settings.model_validate_json(objects["ConfigMap"][0]["data"]["settings.json"])


def test_the_charts_defaults_are_the_operators():
    objects = render()

    defaults = Settings(submitter_policy="ft-finetune-operator-submitter")
    assert settings_in(objects).model_dump(exclude={"trainer"}) == defaults.model_dump(exclude={"trainer"})
    assert "PodMonitor" not in objects


def test_the_operator_records_submitters_only_with_the_policy_that_checks_them():
    # Values that are reused from an earlier release lack the whole section.
    for objects in (render("namespaces={a}"), render("submitter=null")):
        (binding,) = objects["ValidatingAdmissionPolicyBinding"]
        (policy,) = objects["ValidatingAdmissionPolicy"]
        names = {binding["metadata"]["name"], binding["spec"]["policyName"], policy["metadata"]["name"]}
        assert names == {settings_in(objects).submitter_policy}

    objects = render("submitter.record=false")
    assert (settings_in(objects).submitter_policy, "ValidatingAdmissionPolicy" in objects) == (None, False)


def test_supplemental_groups_reach_the_trainer_pods():
    settings = settings_in(render("trainer.podSecurityContext.supplementalGroups={44,109}"))
    job = World(settings=settings.to_wire()).prepared().created[-1]

    context = job["spec"]["template"]["spec"]["securityContext"]
    assert (context["supplementalGroups"], context["fsGroup"]) == ([44, 109], 65532)


def test_one_value_moves_every_image():
    objects = render("images.registry=store.example.com/ml/", "images.amd=other.example.com/team/rocm@sha256:ab")
    images = settings_in(objects).placement.images.to_wire()
    images["operator"] = objects["Deployment"][0]["spec"]["template"]["spec"]["containers"][0]["image"]

    assert [image.rpartition("/")[0] for image in images.values()] == ["store.example.com/ml"] * 8
    assert images["amd"].endswith("/rocm@sha256:ab")


@pytest.mark.parametrize("registry", ["", "store.example.com/"])
def test_an_image_with_vllm_may_be_replaced_or_left_empty(registry):
    objects = render(f"images.registry={registry}", "images.nvidiaVllm=", "images.amdVllm=mine:1")
    images = settings_in(objects).placement.images

    assert [images.with_vllm(key) for key in ("nvidia", "amd", "nvidiaCuda13")] == [
        "",
        f"{registry}mine:1",
        f"{images.nvidia_cuda13}-vllm",
    ]


def test_the_manuals_command_lists_every_image_without_a_cluster():
    command = ["helm", "install", "x", CHART, "--dry-run=client", "--kubeconfig", os.devnull]
    notes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("The images in use")[2]
    objects = render()
    operator = objects["Deployment"][0]["spec"]["template"]["spec"]["containers"][0]["image"]

    assert notes.split()[-8:] == [operator, *settings_in(objects).placement.images.to_wire().values()]


def test_naming_namespaces_keeps_rights_policies_and_monitors_to_them():
    objects = render(
        "namespaces={a,b}", "monitors.enabled=true", "trainer.podSecurityContext=null", "timing.gracePeriod=null"
    )

    cluster_wide = [binding["roleRef"]["name"] for binding in objects["ClusterRoleBinding"]]
    assert cluster_wide == ["ft-finetune-operator-nodes", "ft-finetune-operator-crd"]
    assert {binding["metadata"]["namespace"] for binding in objects["RoleBinding"]} == {"a", "b", "system"}
    assert {policy["metadata"]["namespace"] for policy in objects["NetworkPolicy"]} == {"a", "b"}
    assert objects["PodMonitor"][1]["spec"]["namespaceSelector"] == {"matchNames": ["a", "b"]}
    assert (settings_in(objects).namespaces, settings_in(objects).trainer.pod_security_context) == (["a", "b"], {})


def test_a_misspelt_value_is_refused():
    assert "allowRemotecode" in helm_template("security.allowRemotecode=false").stderr


@pytest.mark.parametrize("site", ["eks", "gke", "aks", "coreweave"])
def test_the_ready_values_of_each_site_are_accepted(site):
    networks = settings_in(render(values=CHART / "networks" / f"{site}.yaml")).placement.gpus.networks

    assert networks
    assert all(name.startswith(site) for name in networks)


def test_the_manuals_defaults_reach_the_operator(tmp_path):
    page = (CHART.parents[1] / "docs" / "platform.md").read_text()
    (tmp_path / "values.yaml").write_text(page.partition("```yaml")[2].partition("```")[0])
    defaults = settings_in(render(values=tmp_path / "values.yaml")).defaults_in("team-a")

    assert (defaults.queue, defaults.pod.env_from[0].secret_ref.name) == ("research", "huggingface")


def test_the_dashboard_asks_only_for_metrics_that_exist():
    (config_map,) = [
        entry for entry in render("dashboard.enabled=true")["ConfigMap"] if "dashboard" in entry["metadata"]["name"]
    ]
    panels = json.loads(config_map["data"]["finetune-operator.json"])["panels"]
    asked = {
        name
        for panel in panels
        for name in re.findall(r"finetune_(?:operator|trainer)_\w+", panel["targets"][0]["expr"])
    }
    state = ProgressState()
    state.start(RuntimeReport(attention="sdpa"), 9, HeldOutMetrics.of(1, {"score": 1}), [])
    for step in (1, 2):
        numbers = dict.fromkeys(
            ("loss", "grad_norm", "learning_rate", "tokens", "trained_tokens", "tokens_per_second", "mfu"), 1
        )
        state.record_step(StepMetrics(step=step, **numbers))
    served = {metric.name for metric in (*REGISTRY.collect(), *_ProgressCollector(state).collect())}

    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert len(asked) == len(panels)
    assert {name.removesuffix("_total") for name in asked} <= served
