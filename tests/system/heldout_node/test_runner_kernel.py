"""What the runner reads from the kernel about networks and processes."""

import json
import os
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from heldout_node.runner import processes

IN_A_NAMESPACE = """
import json, socket, sys
from heldout_node import netlink
from heldout_node.runner import userns
from heldout_node.runner.network import Network

def change():
    with netlink.connect() as kernel:
        kernel.link("add", ifname="left", kind="veth", peer="right")
        left, right = map(socket.if_nametoindex, ("left", "right"))
        def up():
            for index in (left, right):
                kernel.link("set", index=index, state="up")
        exec(sys.argv[1], locals())

userns._map_alone(0, 0)
network = Network(isolated=True)
network.call(change)
print(json.dumps([network.view().model_dump()["interfaces"], list(sys.modules)]))
"""
# IPv6 would give each interface that is up an address and a route of its own.
UP = "[kernel.link('set', index=i, mtu=1000) for i in (left, right)]; up(); "
ROUTE = "kernel.route('add', dst='192.0.2.0/24', "


def look(change):
    command = [sys.executable, "-c", IN_A_NAMESPACE, change]
    interfaces, modules = json.loads(subprocess.check_output(command))
    return {link.pop("name"): {fact for fact in link if link[fact]} for link in interfaces}, modules


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (UP, {"up"}),
        ("kernel.addr('add', index=left, address='2001:db8::1', prefixlen=64)", {"has_address"}),
        (UP + ROUTE + "oif=left)", {"up", "has_route"}),
        (UP + ROUTE + "oif=left, table=1000)", {"up", "has_route"}),
        (UP + ROUTE + "multipath=[{'oif': right}, {'oif': left}])", {"up", "has_route"}),
    ],
    ids=["up", "address", "route", "route-in-another-table", "second-hop"],
)
def test_the_view_shows_what_an_interface_has(change, facts):
    assert look(change)[0]["left"] == facts


def test_the_view_is_of_its_own_namespace_and_loads_only_part_of_pyroute2():
    interfaces, modules = look("")
    assert interfaces["lo"] == {"up", "has_address", "has_route"}
    assert interfaces["left"] == interfaces["right"] == set()
    assert "pyroute2.iproute.linux" in modules
    assert not {"pyroute2.ndb", "sqlite3"} & set(modules)


def test_a_process_that_cannot_be_read_does_not_hide_the_others(monkeypatch):
    def ppid(process, read=psutil.Process.ppid):
        if process.pid == os.getppid():
            raise psutil.AccessDenied(process.pid)
        return read(process)

    monkeypatch.setattr(psutil.Process, "ppid", ppid)
    script = "exec 3<&0; cat <&3 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdin=PIPE, stdout=PIPE) as child:
        grandchild = int(child.stdout.readline())
        assert {child.pid, grandchild} <= set(processes.descendants(os.getpid()))
        assert list(processes.descendants(child.pid)) == [grandchild]
