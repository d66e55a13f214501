"""News about objects may come late, twice or not at all."""

import pytest

from finetune_operator.cluster.object_store import ObjectStore

KEY = ("ml", "a")


def body(uid, version, name="a", namespace="ml"):
    return {"metadata": {"namespace": namespace, "name": name, "uid": uid, "resourceVersion": str(version)}}


@pytest.fixture
def held():
    return {}


@pytest.fixture
def store(held):
    def put(body):
        held[body["metadata"]["uid"]] = int(body["metadata"]["resourceVersion"])

    return ObjectStore(put, lambda key, uid: held.pop(uid))


def test_a_late_event_does_not_undo_the_reply_to_a_write(store, held):
    store.put(body("one", 10))
    store.put(body("one", 9))

    assert held == {"one": 10}


def test_a_late_reply_does_not_bring_a_deleted_object_back(store, held):
    store.drop(KEY, "one")
    store.put(body("one", 10))

    assert held == {}


def test_a_namesake_replaces_the_old_object_and_survives_its_late_deletion(store, held):
    store.put(body("one", 1))
    store.put(body("two", 3))
    store.drop(KEY, "one")

    assert held == {"two": 3}


def test_a_list_reveals_missed_deletions_but_says_nothing_of_newer_objects_or_other_namespaces(store, held):
    for item in (body("listed", 1), body("missed", 2, "b"), body("newer", 9, "c"), body("elsewhere", 3, "d", "web")):
        store.put(item)
    store.drop_missing("ml", {KEY: "listed"}, version=5)

    assert held.keys() == {"listed", "newer", "elsewhere"}
