"""`run --code`: what is packed, and what unpacking can do."""

import io
import os
import subprocess
import tarfile

import pytest

from spmd_supervisor.install.bundle import MAX_UNPACKED_BYTES, BadBundle, unpack
from spmdjob.client import Invalid
from spmdjob.client.bundle import pack


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def send(folder, tmp_path):
    (arrived := tmp_path / "arrived").mkdir()
    unpack(b"".join(pack(folder)), arrived)
    return arrived


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("sent", [".", "app"])
def test_it_holds_what_git_would_add(tmp_path, sent):
    rules = {
        ".gitignore": "\ufeff# note\r\n*.log\r\n!keep.log\r\n/top\r\nbuild/\r\n**/cache/*.bin\r\n",
        "app/.gitignore": "!again.log\ndata/*\n!data/small\n\\#hash\nspace\\ \n",
        ".git/info/exclude": "private\n",
    }
    names = "a.log keep.log top build/x build/keep.log app/top app/build app/b.log app/again.log "
    names += "app/data/big app/data/small app/#hash app/x/cache/y.bin app/private app/é.py -rf"
    repository = make(tmp_path / "repository", dict.fromkeys([*names.split(), "app/space "], ""))
    git = ["git", "-c", "core.excludesFile=/dev/null", "-C", repository / sent]
    subprocess.run(["git", "init", "-q", repository], check=True)
    make(repository, rules)
    listed = subprocess.check_output([*git, "ls-files", "-z", "--others", "--exclude-standard"])
    assert files_in(send(repository / sent, tmp_path)) == sorted(listed.decode().split("\0")[:-1])


def test_modes_and_links_arrive_and_what_no_host_needs_does_not(tmp_path):
    extras = {"v/pyvenv.cfg": "", "__pycache__/a.pyc": "", "docs/a": "", ".spmdjobignore": "docs"}
    folder = make(tmp_path / "code", {"run.sh": "", "lib/a.py": "A", **extras})
    (folder / "run.sh").chmod(0o700)
    (folder / "alias").symlink_to(folder / "lib")
    os.link(folder / "lib/a.py", folder / "hard.py")
    os.mkfifo(folder / "pipe")
    arrived = send(folder, tmp_path)
    assert files_in(arrived) == [".spmdjobignore", "hard.py", "lib/a.py", "run.sh"]
    assert (os.readlink(arrived / "alias"), (arrived / "hard.py").read_text()) == ("lib", "A")
    modes = [(arrived / name).stat().st_mode & 0o7777 for name in ("run.sh", "hard.py", "lib")]
    assert modes == [0o777, 0o666, 0o777]


def test_a_folder_that_is_too_large_is_refused_with_its_largest_files(tmp_path):
    make(tmp_path, {"a.py": "A", "data/weights": os.urandom(9 * 2**20)})
    with pytest.raises(Invalid, match=r"(?s)limit, 8.0 MiB.*\.gitignore.*9.0 MiB  data/weights"):
        pack(tmp_path)
    os.truncate(tmp_path / "a.py", 2**40)
    with pytest.raises(Invalid, match=r"(?s)limit is 64.0 MiB.*files:\n *1048576.0 MiB  a.py"):
        pack(tmp_path)


def test_a_folder_that_would_not_work_is_refused(tmp_path):
    with pytest.raises(Invalid, match="no file to send"):
        pack(tmp_path)
    with pytest.raises(Invalid, match="not a folder"):
        pack(tmp_path / "absent")
    (tmp_path / "data").symlink_to(tmp_path.parent)
    with pytest.raises(Invalid, match=r"data is a link to .*, outside the folder"):
        pack(tmp_path)


def archive(*entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:xz", preset=0) as tar:
        for name, fields in entries:
            entry = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(entry, field, value)
            tar.addfile(entry, io.BytesIO(bytes(entry.size)))
    return buffer.getvalue()


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", {})],
        [("{parent}/outside", {})],
        [("up", link("..")), ("up/outside", {})],
        [("out", link("../outside")), ("out", {})],
        [("hard", link("../outside", tarfile.LNKTYPE))],
        [("device", {"type": tarfile.CHRTYPE})],
        [("bomb", {"size": MAX_UNPACKED_BYTES + 1})],
    ],
    ids=lambda entries: entries[-1][0],
)
def test_an_archive_cannot_write_outside_its_folder(tmp_path, entries):
    (folder := tmp_path / "code").mkdir()
    with pytest.raises(BadBundle):
        unpack(archive(*((n.format(parent=tmp_path), f) for n, f in entries)), folder)
    assert (list(tmp_path.iterdir()), files_in(folder)) == ([folder], [])


def test_a_damaged_archive_is_refused(tmp_path):
    parts = pack(make(tmp_path / "code", {"a": os.urandom(2**20)}))
    with pytest.raises(BadBundle):
        unpack(parts[0], tmp_path)
