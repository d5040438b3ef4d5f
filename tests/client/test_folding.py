"""Merging hosts' lines."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from spmdjob.access.folding import Folder
from spmdjob.client import HostId, LogLine


def add(folder, host, texts, due=0.0, time=0.0):
    for index, text in enumerate(texts):
        folder.add(LogLine((HostId(0, host),), text, time + index), due)


def shown(lines):
    return [(line.text, [host.host for host in line.hosts]) for line in lines]


def test_equal_lines_fold_around_each_hosts_own():
    folder = Folder(3, fold=True)
    add(folder, 0, "xay")
    add(folder, 1, "xbby", time=10)
    add(folder, 2, "xy", time=20)
    assert shown(folder.take(0)) == [
        ("x", [0, 1, 2]),
        ("a", [0]),
        ("b", [1]),
        ("b", [1]),
        ("y", [0, 1, 2]),
    ]


def test_a_line_waits_only_until_all_have_printed_it_or_it_is_due():
    folder = Folder(2, fold=True)
    add(folder, 0, "xy", due=5)
    assert shown(folder.take(4)) == []
    add(folder, 1, "x", due=9)
    assert shown(folder.take(4)) == [("x", [0, 1])]
    assert shown(folder.take(5)) == [("y", [0])]


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.booleans())), st.booleans())
def test_no_line_is_lost_and_each_hosts_keep_their_order(printed, fold):
    folder, lines = Folder(4, fold=fold), []
    for now, (host, text, look) in enumerate(printed):
        add(folder, host, text, due=now + 3, time=now)
        lines += folder.take(now) if look else ()
    lines = shown([*lines, *folder.take(math.inf)])
    for host in range(4):
        assert [t for t, hosts in lines if host in hosts] == [t for h, t, _ in printed if h == host]
    assert fold or len(lines) == len(printed)
