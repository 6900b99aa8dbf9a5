"""A node goes away, and the registry and the node that are left are of the other version."""

import pytest

from tests.compat.support import (
    AGES,
    OTHER,
    assert_all_read_the_same,
    describe,
    fails_with,
    write_in_turns,
)


@pytest.mark.parametrize("age", AGES, ids="{}-node".format)
def test_what_a_killed_node_held_is_read_from_replicas_or_recomputed_by_the_other_version(
    start, connect, age
):
    registry = start(OTHER[age])
    doomed = start(age, "--join", registry.address, "--name", "doomed")
    users = {age: connect(age, registry, node="doomed") for age in AGES}
    shapes = [("arrow", "keyed"), ("numpy", "seeded"), ("arrow", "dataset")]
    replicated = [write_in_turns(users.values(), describe(*s, replicas=2)) for s in shapes]
    single = [(age, write_in_turns([users[age]], describe(*s))) for age in AGES for s in shapes]
    everything = replicated + [data for _, data in single]
    before = [users["old"].verify(data) for data in everything]
    for writer, user in users.items():
        user.put(writer, "medium", 1, replicas=2)

    doomed.kill()

    for writer, data in single:
        with fails_with("DataLostError"):
            users[OTHER[writer]].verify(data)
        assert users[OTHER[writer]].recompute(data) == list(range(data["outputs"]))
    assert [assert_all_read_the_same(users.values(), data) for data in everything] == before
    for writer in AGES:
        users[OTHER[writer]].verify_value(writer, "medium", 1)


@pytest.mark.parametrize("age", AGES, ids="{}-client".format)
def test_the_node_of_a_client_hands_its_data_to_a_daemon_of_the_other_version(
    start, connect, tmp_path, age
):
    registry = start(OTHER[age])
    owner = connect(age, registry, serve=True, dir=str(tmp_path / "own"))
    reader = connect(OTHER[age], registry)
    data = write_in_turns([owner], describe("arrow", "keyed"))
    before = reader.verify(data)
    owner.close()
    assert reader.verify(data) == before
