"""What a machine keeps on its disk for a job over ssh."""

import os
import py_compile
import zlib
from pathlib import Path

import pytest

from spmd_supervisor.command.redraws import BREAK
from spmd_supervisor.host import code, logbook
from spmd_supervisor.host.folder import JobFolder
from spmd_supervisor.host.frames import Refused
from spmd_supervisor.host.requests import Requests
from spmd_supervisor.host.slots import Slot
from spmd_supervisor.host.unattended import patience
from spmd_supervisor.protocol import wire
from spmdjob.ssh.starting.shipment import Shipment


@pytest.fixture
def folder(tmp_path):
    found = JobFolder.of(str(tmp_path / "root"), "job", 0)
    os.makedirs(found.path)
    return found


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/lib").mkdir(parents=True)
    (tmp_path / "source/train.py").write_text("x = 1\n")
    (tmp_path / "source/lib/data.txt").write_text("rows")
    (tmp_path / "source/link").symlink_to("lib/data.txt")
    return tmp_path / "source"


def ship(source, folder):
    """The files that had to be sent, and those that were set aside."""
    shipment = Shipment(source)
    sent = code.lacking(folder, shipment.listing)
    contents = {path: (source / path).read_bytes() for path in sent}
    return sent, code.install(folder, shipment.listing, contents)


def test_a_write_that_is_cut_short_leaves_the_value_before_it(tmp_path):
    slot = Slot(str(tmp_path / "slot"))
    slot.create("first", 100)
    slot.write({"second": "x" * 50})
    slot.write("third")
    assert slot.read() == "third"
    with (tmp_path / "slot.0").open("r+b") as file:
        file.seek(15)
        file.write(b"\0\0")
    assert slot.read() == {"second": "x" * 50}


def test_a_value_that_grows_within_its_room_needs_no_new_disk(tmp_path):
    slot = Slot(str(tmp_path / "slot"))
    slot.create("", 1000)
    before = {(p.stat().st_ino, p.stat().st_size) for p in tmp_path.iterdir()}
    for size in (900, 10, 800):
        slot.write("x" * size)
        assert slot.read() == "x" * size
    assert {(p.stat().st_ino, p.stat().st_size) for p in tmp_path.iterdir()} == before


def test_only_what_has_changed_is_sent_and_what_is_gone_goes(source, folder):
    assert ship(source, folder) == (["lib/data.txt", "train.py"], [])
    assert Path(folder.work, "link").read_text() == "rows"
    (source / "train.py").write_text("x = 2\n")
    (source / "link").unlink()
    assert ship(source, folder) == (["train.py"], [])
    assert sorted(os.listdir(folder.work)) == ["lib", "train.py"]
    (source / "train.py").chmod(0o755)
    ship(source, folder)
    assert os.access(Path(folder.work, "train.py"), os.X_OK)


def test_an_edit_of_the_same_size_leaves_no_bytecode_of_the_old_file(source, folder):
    ship(source, folder)
    compiled = py_compile.compile(f"{folder.work}/train.py")
    (source / "train.py").write_text("x = 2\n")
    ship(source, folder)
    assert not os.path.exists(compiled)


def test_a_file_that_the_job_has_changed_is_set_aside_and_never_overwritten(source, folder):
    ship(source, folder)
    for number in (1, 2):
        Path(folder.work, "lib/data.txt").write_text(f"result {number}")
        assert ship(source, folder)[1] == [f"{folder.work}/lib/data.txt.kept-{number}"]
    kept = {path.name: path.read_text() for path in Path(folder.work, "lib").iterdir()}
    assert kept == {
        "data.txt": "rows",
        "data.txt.kept-1": "result 1",
        "data.txt.kept-2": "result 2",
    }


def test_withdrawing_leaves_exactly_what_the_job_has_written(source, folder):
    ship(source, folder)
    Path(folder.work, "lib/out").write_text("new")
    Path(folder.work, "train.py").write_text("changed")
    code.withdraw(folder)
    left = sorted(str(path.relative_to(folder.work)) for path in Path(folder.work).rglob("*"))
    assert left == ["lib", "lib/out", "train.py"]


def test_nothing_is_removed_through_a_link_that_the_job_has_made(source, folder, tmp_path):
    ship(source, folder)
    Path(folder.work, "lib").rename(tmp_path / "moved")
    Path(folder.work, "lib").symlink_to(tmp_path / "moved")
    code.withdraw(folder)
    assert (tmp_path / "moved/data.txt").read_text() == "rows"


def read_all(prefix, position=0, attempt=None):
    lines = []
    while (found := logbook.read(prefix, position, attempt))[0] != position:
        position = found[0]
        lines += [line.split(b" ", 2)[2] for line in found[1].split(b"\n")[:-1]]
    return lines


def test_lines_know_their_attempt_and_the_streams_do_not_mix(folder):
    writer = logbook.Writer(folder.logs, 0)
    writer.write(1, b"one\nhalf ")
    writer.write(2, b"\xff error\n")
    writer.write(1, b"whole\n")
    writer.write(2, b"spmdjob: attempt 1 starts\n")
    writer.write(1, b"bar 1" + BREAK + b"\rbar 2\nno end")
    writer.write(1, b"")
    assert read_all(folder.logs, attempt=0) == [b"one", b"\xff error", b"half whole"]
    assert read_all(folder.logs, logbook.start_of_tail(folder.logs, 1, 0), 0) == [b"half whole"]
    assert read_all(folder.logs, logbook.start_of_tail(folder.logs, 0, None)) == []
    last = read_all(folder.logs, logbook.start_of_tail(folder.logs, 3, None))
    assert [last[0], *last[2:]] == [b"spmdjob: attempt 1 starts", b"\rbar 2", b"no end"]


def test_a_flood_keeps_its_end_in_bounded_room(folder):
    writer = logbook.Writer(folder.logs, 0)
    for number in range(1000):
        writer.write(1, b"%d %s\n" % (number, b"x" * 60_000))
    assert sum(path.stat().st_size for path in Path(folder.path).iterdir()) < 33 * 2**20
    notice, *lines = read_all(folder.logs)
    assert notice.endswith(b"bytes of output were dropped for room")
    numbers = [int(line.split()[0]) for line in lines]
    assert numbers == list(range(numbers[0], 1000))
    assert len(numbers) * 60_000 > 24 * 2**20


def test_half_a_line_from_a_power_cut_does_not_hide_the_next_boot(folder):
    logbook.Writer(folder.logs, 0).write(1, b"before\n")
    with open(folder.logs + "0", "ab") as file:
        file.write(b"12345.6 0 cut sh")
    logbook.Writer(folder.logs, 1).write(1, b"after\n")
    assert read_all(folder.logs) == [b"before", b"after"]


def agent(root):
    requests = Requests(str(root))
    requests.attend("job", 0)
    return requests


@pytest.fixture
def installed(tmp_path):
    launch = {"uid": "u", "release": "r", "env": {"SPMD_HOST_MARK": "none of ours"}}
    first = agent(tmp_path)
    first.install(launch, {"stamp": [1, "a", 0]}, {}, {}, zlib.compress(b""))
    yield first
    first.release([1, "a"])


def test_a_later_claim_voids_the_writes_and_starts_of_an_earlier_one(installed, tmp_path):
    assert installed.put("u", [1, "a"], {"stamp": [1, "a", 1]})
    assert agent(tmp_path).put("u", [2, "b"], None)
    assert not installed.put("u", [1, "a"], {"stamp": [1, "a", 2]})
    installed.start("u", [1, "a"], {"uid": "i"})
    assert installed.record() == {"stamp": [1, "a", 1]}
    assert "instance" not in installed.sight()


def test_a_job_is_controlled_from_its_install_until_that_claim_is_released(installed, tmp_path):
    other = agent(tmp_path)
    installed.release([0, "earlier"])
    assert other.sight()["controlled"]
    installed.release([1, "a"])
    assert not installed.sight()["controlled"]


def test_an_install_that_its_undoing_has_overtaken_leaves_nothing(tmp_path):
    requests = agent(tmp_path)
    requests.remove("u", keep_code=False)
    requests.install({"uid": "u"}, {"stamp": [1, "b", 0]}, {"lib": "d"}, {}, zlib.compress(b""))
    assert not list(tmp_path.iterdir())


def test_a_write_that_arrives_late_does_not_undo_a_newer_one(installed):
    for serial in (2, 1):
        installed.put("u", [1, "a"], {"stamp": [1, "a", serial]})
    assert installed.record() == {"stamp": [1, "a", 2]}


def test_a_request_about_an_earlier_job_of_the_name_leaves_this_one_alone(installed):
    with pytest.raises(Refused, match="no longer has the job's files"):
        installed.put("earlier", [9, "z"], None)
    installed.remove("earlier", keep_code=False)
    assert installed.sight()["claim"] == [1, "a"]


def test_a_folder_of_another_machine_in_a_shared_home_is_refused(installed, tmp_path, monkeypatch):
    monkeypatch.setattr("spmd_supervisor.host.instances.identity", lambda: ["other", "1234"])
    with pytest.raises(Refused, match="shares its home folder"):
        agent(tmp_path)


def test_a_supervisor_that_is_alone_stays_longest_for_a_snapshot_that_a_restart_needs():
    failed, succeeded = wire.Report(0), wire.Report(0, succeeded=True)
    assert patience(succeeded, has_snapshots=True) == 0
    assert patience(failed, has_snapshots=False) == 60
    assert patience(failed, has_snapshots=True) == 3 * 86400
