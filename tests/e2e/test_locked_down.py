"""A cluster with a registry of its own, whose pods run as a user that the image has never heard of."""

import pytest

from support.cluster import setting

pytestmark = pytest.mark.e2e

UID = 1_000_650_000


def test_one_value_moves_the_images_and_any_uid_can_train(cluster, workspace):
    registry, trainer = setting("TRAINER_IMAGE").rsplit("/", 1)
    operator = setting("OPERATOR_IMAGE").rsplit("/", 1)[1]
    with cluster.configured(
        f"images.operator=upstream.invalid/{operator}",
        f"images.cpu=upstream.invalid/{trainer}",
        f"images.registry={registry}",
        f"trainer.podSecurityContext.runAsUser={UID}",
    ):
        workspace.submit("job")
        plan = workspace.wait_phase("job", "Succeeded")["plan"]

    assert plan["image"] == setting("TRAINER_IMAGE")
    assert (workspace.path / "job/model/config.json").stat().st_uid == UID
    for pod in workspace.list("pods"):
        (container,) = pod["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert not pod["spec"]["automountServiceAccountToken"]
