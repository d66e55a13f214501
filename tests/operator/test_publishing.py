"""A job that publishes its result: one pod without GPUs for each address, and no failure that loses the result."""

import copy
from types import SimpleNamespace

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.errors import ClusterError
from finetune_api.labels import OVERWRITE_ANNOTATION, PUBLISH_ANNOTATION
from finetune_api.outcome import Outcome
from finetune_api.progress import Progress, StepProgress
from finetune_api.publishing import Published
from finetune_api.reasons import Reason
from finetune_api.status import Cause
from finetune_client import Client, Job
from finetune_client.publishing import publish_patch
from finetune_client.submission import _as_new_job
from finetune_operator.decisions.decide import decide
from finetune_operator.decisions.launch import as_refused
from support.world import FACTS, World, container_of, failure, pod_of, variables_of

IMAGE, HUB = "oci://registry.example/team/tuned:v1", "hf://team/tuned"
DIGEST = "sha256:" + "a" * 64
OUTPUT = {"uri": "pvc://work/out"}


def exported(*addresses, progress=None, **spec):
    world = World(output=OUTPUT | ({"publish": list(addresses)} if addresses else {}), **spec).running()
    for pod in world.pods:
        world.exit(pod, Outcome(result="exported", progress=progress and Progress(progress=progress)), code=0)
    return world.settle()


def publication(world):
    return Assignment.from_variable(variables_of(world.publish_pod)[ASSIGNMENT_VARIABLE]).publication


def succeed(world):
    published = Published(uri=publication(world).uri, digest=DIGEST)
    world.exit(world.publish_pod, Outcome(result="published", published=published), code=0)
    return world.settle()


def fail(world, reason):
    world.exit(world.publish_pod, failure(reason))
    return world.settle()


def condition(world):
    (found,) = (entry for entry in world.status.conditions if entry.type == "Published")
    return found.status, found.reason


def ask_again(world, token="1"):
    world.job["metadata"]["annotations"] = {PUBLISH_ANNOTATION: token}
    world.put(world.job)
    return world.settle()


def publish_pods(world):
    return [pod["metadata"]["name"] for pod in world.all("Pod") if "-publish-" in pod["metadata"]["name"]]


def test_a_job_succeeds_only_once_each_address_holds_its_result():
    world = exported(IMAGE, HUB)
    assert (world.state, publication(world).uri, Job(world.job).has_ended) == (("Publishing", None), IMAGE, False)
    assert (world.status.gpu_use, world.status.completion_time) == (None, None)
    assert publication(world).job_ended == world.status.attempt.ended_at is not None
    assert (succeed(world).state, publication(world).uri) == (("Publishing", None), HUB)
    assert condition(world) == ("False", "Publishing")

    assert (succeed(world).state, condition(world)) == (("Succeeded", None), ("True", "Published"))
    assert [(entry.uri, entry.digest) for entry in world.status.published] == [(IMAGE, DIGEST), (HUB, DIGEST)]
    assert (Job(world.job).has_ended, Job(world.job).failure) == (True, None)
    assert [event.reason for event in world.events][-3:] == ["Published", "Published", "Succeeded"]
    assert (world.status.attempt.stage, len(publish_pods(world))) == ("train", 1)


def test_only_the_pods_that_talk_to_a_registry_get_its_secret_and_a_publish_pod_has_no_gpus_and_no_rows():
    def logins(child):
        secrets = [volume["secret"]["secretName"] for volume in pod_of(child)["spec"]["volumes"] if "secret" in volume]
        return secrets, "DOCKER_CONFIG" in variables_of(child)

    world = World(output=OUTPUT | {"publish": [IMAGE]}, dataset={"uri": "pvc://rows/a"}, registrySecret="login")
    world.add_claim("rows")
    assert logins(world.settle().child) == (["login"], True)
    assert logins(world.running().child) == ([], False)
    world.exit(world.pods[0], Outcome(result="exported"), code=0)
    pod = world.settle().publish_pod
    assert logins(pod) == (["login"], True)
    assert (container_of(pod)["command"][-1], container_of(pod)["resources"]["limits"]) == ("publish", {})
    claims = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]
    assert [claim["claimName"] for claim in claims] == ["work"]
    assert pod["spec"]["tolerations"] == pod_of(world.child)["spec"]["tolerations"]


def test_a_refused_address_keeps_the_result_and_the_other_addresses_and_is_tried_again_without_training():
    world = exported(IMAGE, HUB)
    refused = world.publish_pod["metadata"]["name"]
    succeed(fail(world, Reason.ACCESS_DENIED))
    assert (world.state, condition(world)) == (("Succeeded", "AccessDenied"), ("False", "AccessDenied"))
    assert world.status.message.startswith(f"Not published to {IMAGE}: AccessDenied happened.")
    assert (world.status.model_uri, [entry.uri for entry in world.status.published]) == ("pvc://work/out/model", [HUB])
    assert (Job(world.job).has_ended, Job(world.job).failure.reason) == (True, "AccessDenied")
    assert refused in publish_pods(world.wait(3600))
    ended, created = world.status.completion_time, len(world.created)

    world.job["metadata"]["annotations"] = {PUBLISH_ANNOTATION: "1"}
    assert not Job(world.job).has_ended, "a client must wait even before the operator has seen its request"
    assert (ask_again(world).state, condition(world)) == (("Succeeded", None), ("False", "Publishing"))
    assert (publication(world).uri, publication(world).job_ended) == (IMAGE, ended)
    assert (succeed(world).state, condition(world)) == (("Succeeded", None), ("True", "Published"))
    assert (world.status.unpublished, world.status.completion_time, len(world.created)) == (None, ended, created + 1)
    assert refused not in publish_pods(world)


@pytest.mark.parametrize("fault", ["failure", "deletion", "lost node"])
def test_a_fault_that_may_pass_is_tried_three_times(fault):
    world = exported(IMAGE)
    for number in range(3):
        assert (world.status.phase, world.status.publishing.number) == ("Publishing", number + 1)
        if fault == "failure":
            fail(world, Reason.PUBLISH_FAILED)
        elif fault == "deletion":
            world.stop(world.publish_pod)
        else:
            world.publish_pod["spec"]["nodeName"] = node = world.all("Node")[0]["metadata"]["name"]
            world.container(world.publish_pod, running={})
            world.lose_node(node)
        world.wait(60)
    assert (world.status.phase, len(world.status.unpublished), world.status.publishing.number) == ("Succeeded", 1, 3)
    assert (world.status.restarts, world.status.disruptions) == (0, 0)
    assert ask_again(world).status.publishing.tries == 1


def test_a_worse_result_waits_for_consent():
    worse = StepProgress(step=4, total_steps=4, loss=1.0, eval_loss=3.0, eval_loss_before=2.0)
    world = fail(exported(IMAGE, progress=worse), Reason.WORSE_THAN_BASE)
    assert (world.state, condition(world)) == (("Succeeded", "WorseThanBase"), ("False", "WorseThanBase"))
    succeed(world.edit(output=OUTPUT | {"publish": [IMAGE], "publishIfWorse": True}))
    assert (world.state, condition(world)) == (("Succeeded", "WorseThanBase"), ("True", "Published"))


def test_an_address_may_be_added_after_success_and_holds_off_the_time_to_live():
    world = exported(ttlSecondsAfterFinished=60)
    assert (world.state, world.status.publishing) == (("Succeeded", None), None)
    world.edit(output=OUTPUT | {"publish": [IMAGE]})
    assert (world.wait(120).state, world.cleanup.job_expired) == (("Succeeded", None), False)
    assert succeed(world).cleanup.job_expired


def test_removing_an_address_ends_its_pod():
    world = exported(IMAGE)
    world.container(world.publish_pod, running={})
    assert (world.edit(output=OUTPUT).state, publish_pods(world)) == (("Succeeded", None), [])


def test_a_missing_secret_is_named_and_does_not_hold_the_job_for_ever():
    world = exported(IMAGE, registrySecret="login")
    world.container(world.publish_pod, waiting={"reason": "ContainerCreating"})
    message = 'MountVolume.SetUp failed for volume "finetune-registry" : secret "login" not found'
    world.warn(world.publish_pod, "FailedMount", message)
    assert (world.settle().state, world.status.field) == (("Publishing", "SecretNotFound"), "spec.registrySecret")
    world.wait(300).warn(world.publish_pod, "FailedMount", message)
    assert (world.wait(300).state, publish_pods(world)) == (("Succeeded", "SecretNotFound"), [])
    assert succeed(world.edit(registrySecret="other")).state == ("Succeeded", None)


def test_neither_a_suspension_nor_a_deadline_nor_a_quota_takes_the_result_away():
    world = exported(IMAGE, activeDeadlineSeconds=60)
    assert world.edit(suspend=True).wait(120).state == ("Publishing", None)
    quota = Cause(reason=Reason.ADMISSION_REFUSED, message="exceeded quota")
    assert as_refused(world.observe(), world.status, quota).phase == "Publishing"
    refused = as_refused(succeed(world).observe(), world.status, quota)
    assert (refused.phase, refused.plan, "exceeded quota" in refused.message) == ("Succeeded", world.status.plan, True)


def test_a_pod_that_can_never_be_created_does_not_hold_the_job_for_ever():
    world = exported()
    world.job["spec"]["output"] = OUTPUT | {"publish": [IMAGE]}
    world.put(world.job)
    refused = as_refused(world.observe(), world.status, Cause(reason=Reason.INVALID_SPEC, message="no such field"))
    assert [(entry.uri, entry.message) for entry in refused.unpublished] == [(IMAGE, "no such field")]


def test_consent_to_overwrite_covers_only_the_addresses_that_it_was_given_for():
    def ask(*targets, overwrite):
        patch = publish_patch(Job(world.job), targets, overwrite=overwrite, if_worse=False)
        world.job["metadata"].setdefault("annotations", {}).update(patch["metadata"]["annotations"])
        world.edit(output=world.job["spec"]["output"] | patch["spec"]["output"])

    def consent():
        assignment = Assignment.from_variable(variables_of(world.publish_pod)[ASSIGNMENT_VARIABLE])
        return assignment.publication.uri, assignment.may_overwrite(assignment.publication.uri)

    world = fail(exported(IMAGE), Reason.PUBLISH_CONFLICT)
    ask(HUB, overwrite=True)
    assert consent() == (IMAGE, False)
    fail(world, Reason.PUBLISH_CONFLICT)
    assert consent() == (HUB, True)
    succeed(world)
    ask(overwrite=True)
    assert consent() == (IMAGE, True)
    succeed(world)
    ask(f"{HUB}-2", overwrite=False)
    assert consent() == (f"{HUB}-2", False)
    assert OVERWRITE_ANNOTATION not in _as_new_job(world.job, "ada")["metadata"]["annotations"]


def test_two_clients_that_add_an_address_at_once_lose_neither():
    world, client = exported(), Client.__new__(Client)
    read = [copy.deepcopy(world.job), world.edit(output=OUTPUT | {"publish": [IMAGE]}).job]

    def patch_job(name, patch, *_, **options):
        if patch["metadata"].get("resourceVersion") not in (None, world.job["metadata"]["resourceVersion"]):
            raise ClusterError("the object has been modified", 409)
        return world.edit(output=OUTPUT | patch["spec"]["output"]).job

    client.cluster = SimpleNamespace(get_job=lambda name: read.pop(0), patch_job=patch_job)
    assert client.publish("job", HUB).spec.output.publish == [IMAGE, HUB]


def test_an_operator_that_stops_before_it_writes_the_status_adopts_the_pod():
    world = exported()
    world.job["spec"]["output"] = OUTPUT | {"publish": [IMAGE]}
    world.put(world.job)
    (pod,) = decide(world.observe()).create
    world.put(pod)
    world.restart_operator()
    created = len(world.created)
    assert (world.settle().status.publishing.uri, len(world.created)) == (IMAGE, created)


def test_a_job_whose_output_was_finished_already_publishes_it():
    world = World(output=OUTPUT | {"publish": [IMAGE]})
    world.exit(world.settle().child, Outcome(result="exported", facts=FACTS), code=0)
    assert (succeed(world.settle()).state, world.all("Job")) == (("Succeeded", None), [])
