import os
import socket

import psutil
import pytest

from tests import free_ports
from trtd._host import ports


@pytest.mark.parametrize(
    ("held", "wanted"),
    [("127.0.0.2", "127.0.0.2"), ("127.0.0.2", "0.0.0.0"), ("0.0.0.0", "127.0.0.2")],
)
def test_a_taken_port_names_its_holder(held, wanted):
    with socket.create_server((held, 0)) as holder:
        port = holder.getsockname()[1]
        finding = ports.obstacle(wanted, port, "HTTP")
    assert finding.cause == "port-in-use"
    holder = f"{psutil.Process().name()} (pid {os.getpid()})"
    assert finding.message == f"Port {port} (HTTP) is in use by {holder}."


def test_the_same_port_of_another_address_is_free_and_stays_so():
    with free_ports.reserved() as port, socket.create_server(("127.0.0.2", port)):
        assert ports.obstacle("127.0.0.3", port, "HTTP") is None
        socket.create_server(("127.0.0.3", port)).close()


def test_the_closed_connections_of_an_earlier_server_are_no_obstacle():
    with free_ports.reserved() as port:
        address = "127.0.0.2", port
        with socket.create_server(address) as server, socket.create_connection(address):
            server.accept()[0].close()
        assert ports.obstacle(*address, "HTTP") is None


def test_a_block_is_reserved_once_and_only_while_all_of_it_is_free(monkeypatch):
    family, taken = f"test {os.getpid()}", {5099}
    monkeypatch.setattr(ports, "is_unused", lambda port: port not in taken)
    assert ports.reserve_block(family, 5000) is None
    taken.clear()
    with ports.reserve_block(family, 5000):
        assert ports.reserve_block(family, 5000) is None


def test_an_address_that_is_not_this_hosts_is_no_taken_port():
    finding = ports.obstacle("203.0.113.77", 8000, "HTTP")
    assert finding.cause == "cannot-listen"
    assert "203.0.113.77:8000 (HTTP): Cannot assign requested address" in finding.message
