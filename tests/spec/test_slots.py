"""The ports of the slots, with which one host is the head of several replicas."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.spec.support import write
from trtd._spec.reader import read_spec
from trtd._spec.schema import MAX_SLOTS, PORT_NAMES, Ports

ALLOWED = [*range(8000, 8005), *range(8080, 8100), 9000]


@given(st.permutations(ALLOWED))
def test_slots_clash_with_no_port_wherever_the_spec_moves_its_own(order):
    own = dataclasses.replace(Ports.from_base(), **dict(zip(PORT_NAMES, order, strict=False)))
    others = [own.of_slot(slot) for slot in range(1, MAX_SLOTS)]
    taken = {port for each in others for port in (each.http, each.grpc, each.metrics)}
    assert len(taken) == 3 * len(others)
    assert taken <= set(range(8000, 8100)) - {8080, *order[:5], *own.mpi_control, *own.mpi_data}
    assert {(each.mesh, each.health) for each in others} == {(own.mesh, own.health)}
    assert own.of_slot(0) == own


def test_the_ports_are_those_of_the_manual():
    slots = [Ports.from_base().of_slot(slot) for slot in range(MAX_SLOTS)]
    assert [each.http for each in slots] == [8000, 8005, 8081, 8084, 8087, 8090, 8093, 8096]
    assert [each.master for each in slots] == list(range(8010, 8018))


@pytest.mark.parametrize(("line", "slots"), [("", 1), ("replicas = 1", 2), ("replicas = 64", 8)])
def test_a_host_needs_a_slot_for_each_replica_and_one_more(tmp_path, line, slots):
    path = write(tmp_path / "m.toml", f"model_repository = '/m'\nhosts = 'a'\n{line}")
    assert read_spec(path).slots == slots
