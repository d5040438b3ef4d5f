"""Where a process listens on a machine that is told its addresses. Only loopback is dialled."""

import socket
import sys

import pytest

from spmd.islands.doors import Place, split_address
from spmd_supervisor.joining import addresses
from tests.runtime.launcher import free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")

# Reserved for documentation, so no interface has them.
ROUTER, ROUTER_V6 = "203.0.113.7", "2001:db8::7"


def answers_at(listener):
    """Which of three of this machine's addresses lead to it."""

    def answers(address):
        with socket.socket() as caller:
            return caller.connect_ex((address, listener.getsockname()[1])) == 0

    return [number for number in (1, 2, 3) if answers(f"127.0.0.{number}")]


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (["127.0.0.2"], [2]),
        (["127.0.0.2", "127.0.0.2"], [2]),
        (["127.0.0.2", "127.0.0.3"], [1, 2, 3]),
        ([ROUTER], [1, 2, 3]),
        ([ROUTER_V6], [1, 2, 3]),
        ([ROUTER, "127.0.0.2"], [1, 2, 3]),
        (["localhost"], [1, 2, 3]),
    ],
    ids=["one", "one twice", "two", "NAT", "NAT in IPv6", "NAT and one", "a name for loopback"],
)
def test_a_listener_takes_every_interface_only_if_no_single_one_will_do(stated, expected):
    with addresses.listen(stated, 0) as listener:
        assert answers_at(listener) == expected


def test_gloo_is_left_to_itself_where_no_address_is_stated(capsys):
    assert addresses.for_gloo({}) is None
    assert not capsys.readouterr().err


def test_an_address_that_gloo_cannot_bind_is_named_with_the_fix(capsys):
    assert addresses.for_gloo({"SPMD_HOST_ADDRESS": ROUTER}) is None
    said = capsys.readouterr().err
    assert f"{ROUTER}, which is on none of its interfaces" in said
    assert "--ssh vm1=" in said


def test_an_interface_is_found_by_its_address():
    assert addresses.interface_with("127.0.0.1") == "lo"
    assert addresses.interface_with(ROUTER) is None
    if socket.has_dualstack_ipv6():
        assert addresses.interface_with("::1") == "lo"
        assert addresses.interface_with(ROUTER_V6) is None


def place(outer, door, *, has_door, processes=2, coordinator="127.0.0.2:8600"):
    env = {"SPMD_COORDINATOR": coordinator, "SPMD_NUM_PROCESSES": str(processes)}
    return Place.of(env | {"SPMD_ISLAND_ADDRESS": outer}, door, has_door=has_door)


@pytest.mark.parametrize(
    ("coordinator", "captain"), [("10.0.0.2:8600", "10.0.0.2:8604"), ("[fd::2]:1", "[fd::2]:8604")]
)
def test_an_island_finds_its_own_captain_without_its_router(coordinator, captain):
    crew = place(ROUTER, f"{ROUTER}:8604", has_door=False, coordinator=coordinator)
    assert crew.captain == captain


@pytest.mark.parametrize(("outer", "shown"), [(ROUTER, ROUTER), (ROUTER_V6, f"[{ROUTER_V6}]")])
def test_a_process_behind_a_router_gives_other_islands_the_routers_address(outer, shown):
    crew = place(outer, f"{ROUTER}:8604", has_door=False)
    with crew.listen() as listener:
        assert crew.address_of(listener) == f"{shown}:{listener.getsockname()[1]}"
        assert split_address(crew.address_of(listener))[0] == outer


@pytest.mark.parametrize(("processes", "expected"), [(1, [3]), (2, [1, 2, 3])])
def test_a_door_opens_to_the_islands_own_network_only_if_it_has_other_processes(
    processes, expected
):
    port = free_port()
    captain = place("127.0.0.3", f"127.0.0.3:{port}", has_door=True, processes=processes)
    with captain.listen() as listener:
        assert listener.getsockname()[1] == port
        assert answers_at(listener) == expected
