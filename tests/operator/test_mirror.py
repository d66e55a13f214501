"""News about objects may come late, twice or not at all."""

import pytest

from finetune_operator.cluster.mirror import Mirror

KEY = ("ml", "a")


def body(uid, version, name="a", namespace="ml"):
    return {"metadata": {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": str(version)}}


@pytest.fixture
def held():
    return {}


@pytest.fixture
def mirror(held):
    def put(body):
        held[body["metadata"]["uid"]] = int(body["metadata"]["resourceVersion"])

    return Mirror(put, lambda key, uid: held.pop(uid))


def test_a_late_event_does_not_undo_the_reply_to_a_write(mirror, held):
    mirror.put(body("one", 10))
    mirror.put(body("one", 9))

    assert held == {"one": 10}


def test_a_late_reply_does_not_bring_a_deleted_object_back(mirror, held):
    mirror.drop(KEY, "one")
    mirror.put(body("one", 10))

    assert held == {}


def test_a_namesake_replaces_the_old_object_and_survives_its_late_deletion(mirror, held):
    mirror.put(body("one", 1))
    mirror.put(body("two", 3))
    mirror.drop(KEY, "one")

    assert held == {"two": 3}


def test_a_list_reveals_missed_deletions_but_says_nothing_of_newer_objects_or_other_namespaces(mirror, held):
    for item in (body("listed", 1), body("missed", 2, "b"), body("newer", 9, "c"), body("elsewhere", 3, "d", "web")):
        mirror.put(item)
    mirror.drop_missing("ml", {KEY: "listed"}, version=5)

    assert held.keys() == {"listed", "newer", "elsewhere"}
