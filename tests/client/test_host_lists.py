"""`--ssh`: lists and files of hosts, as people write and save them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from spmdjob.errors import Invalid
from spmdjob.ssh.naming.host_lists import read_machines
from spmdjob.ssh.naming.machine import Machine
from tests.pages import blocks


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def saved(content, name="hosts"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return f"@{name}"


def names(*values):
    return [machine.name for machine in read_machines(values)]


def refusal(*values):
    with pytest.raises(Invalid) as caught:
        read_machines(values)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "name", "destination", "port", "address"),
    [
        ("My_vm.example.com", "My_vm.example.com", "My_vm.example.com", None, None),
        ("ada@vm1", "vm1", "ada@vm1", None, None),
        ("ada@example.com@vm1", "vm1", "ada@example.com@vm1", None, None),
        ("ada@192.0.2.1:2222=10.0.0.5", "192.0.2.1:2222", "ada@192.0.2.1", 2222, "10.0.0.5"),
        ("vm1=vm1.internal", "vm1", "vm1", None, "vm1.internal"),
        ("fd00::2222", "fd00::2222", "fd00::2222", None, None),
        ("ada@[fd00::1]=[fd00::2]", "fd00::1", "ada@fd00::1", None, "fd00::2"),
        ("[fd00::1]", "fd00::1", "fd00::1", None, None),
        ("[fd00::1]:2222", "[fd00::1]:2222", "fd00::1", 2222, None),
        ("fe80::1%eth0", "fe80::1%eth0", "fe80::1%eth0", None, None),
        ("ssh://ada@vm1:2222/", "vm1:2222", "ada@vm1", 2222, None),
        ("ssh://vm1:4=10.0.0.5", "vm1:4", "vm1", 4, "10.0.0.5"),
    ],
)
def test_a_host_means_the_same_in_a_list_and_in_a_file(text, name, destination, port, address):
    options, login = (("-p", str(port)), f"ssh -p {port} {destination}") if port else ((), None)
    expected = [Machine(name, destination, options, address, login=login)]
    assert read_machines([text]) == read_machines([saved(text)]) == expected


def test_lists_and_files_keep_their_order():
    assert names("e, d,", saved("c\nb"), "a,ssh://f", "h\ng\n") == list("edcbafhg")


@pytest.mark.parametrize("value", ["@hosts", "./hosts", "hosts", "~/hosts", "@~/hosts"])
def test_a_file_is_found_however_it_is_named(value):
    saved("vm1")
    assert names(value) == ["vm1"]


def test_addresses_as_gcloud_prints_a_list_are_hosts():
    assert names("10.0.0.2;10.0.0.3") == ["10.0.0.2", "10.0.0.3"]


def test_a_pipe_is_a_file():
    reading, writing = os.pipe()
    os.write(writing, b"vm1\nvm2\n")
    os.close(writing)
    with open(reading):
        assert names(f"/dev/fd/{reading}") == ["vm1", "vm2"]


def test_a_host_may_share_its_name_with_a_folder_or_as_a_uri_with_a_file():
    os.mkdir("vm1")
    saved("the log of a run", "vm2")
    assert names("vm1", "ssh://vm2") == ["vm1", "vm2"]
    assert refusal("vm2").endswith("If vm2 is a host, write ssh://vm2")


@pytest.mark.parametrize(
    "content",
    [
        "# The first, vm[0-3]\n\nvm1  # ssh vm0\n \n#vm9\nada@vm2#last",
        "\ufeffvm1\r\nada@vm2\r\n",
        "vm1\rada@vm2\r",
        "\tvm1\t\n\u00a0ada@vm2\u200b\u00a0\n",
        "\ufeffvm1\n\ufeffada@vm2\n",
        "vm1,\u00a0ada@vm2,\n,,\n",
        '"vm1", "ada@vm2"\n',
        "vm1 slots=4\nada@vm2\tslots = 4 max_slots=8\n",
        "# Zürich\nvm1\nada@vm2\n".encode("cp1252"),
    ],
)
def test_how_a_file_was_typed_or_saved_does_not_change_its_hosts(content):
    assert read_machines([saved(content)]) == [Machine("vm1", "vm1"), Machine("vm2", "ada@vm2")]


@pytest.mark.parametrize("between", ["=", " = ", " ", "\t", "\u00a0", " slots=4 "])
@pytest.mark.parametrize("host", ["vm1", "192.0.2.1"])
def test_a_second_column_is_the_address(host, between):
    expected = [Machine(host, host, address="10.0.0.5")]
    assert read_machines([saved(f"{host}{between}10.0.0.5")]) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("10.0.0.5 vm1 vm1.internal", "/etc/hosts: write 10.0.0.5 to connect to the address, or"),
        ("vm1,10.0.0.5", "give each a line, or write 'vm1=10.0.0.5'"),
        ("vm1 vm2", "a comma or a new line between hosts, and # before a comment"),
        ("vm1=10.0.0.5 10.0.0.6", "several words"),
        ("[workers]", "Ansible"),
        ("vm1 ansible_host=10.0.0.5", "Ansible"),
        ("$ ssh -p 2222 ada@vm1", "write the host alone"),
        ("ssh 10.0.0.5", "write the host alone"),
        ("Host vm1", "~/.ssh/config"),
        ("- vm1", "marker"),
        ("1. vm1", "marker"),
        *[(r, "is a range") for r in ["vm[0-3]", "vm[0,2]", "vm[01:04]", "vm{0..3}", "10.0.0.1-4"]],
        ("vm1:4", "remove it, or write ssh://vm1:4"),
        *[(f"vm1:{port}", "from 1 to 65535") for port in ["", "0", "65536", "ssh"]],
        *[(typo, "four numbers") for typo in ["10.0.0.256", "010.0.0.1", "10.0.1", "4"]],
        ("fd00:::1", "[ADDRESS]:PORT"),
        ("vm1=10.0.0.5:22", "with no port"),
        ("vm1=", "has no address"),
        ("ada@", "has no host"),
        ("http://vm1", "is not a host"),
        ("vm\u20131", "ASCII"),
        ('"vm1', "ASCII"),
    ],
)
def test_a_doubtful_line_is_refused_with_its_place_and_the_fix(line, words):
    message = refusal(saved(f"# hosts\r\nvm0\r\n{line}\r\n"))
    assert message.startswith("hosts, line 3: ")
    assert words in message


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_powershell_wrote_is_to_be_saved_as_utf8(encoding):
    message = refusal(saved("vm1\n".encode(encoding)))
    assert message.startswith("hosts, line 1: ")
    assert "plain UTF-8" in message


@pytest.mark.parametrize("form", ["{}", "{}@vm1", "ada@{}", "ssh://{}", "vm1={}", "vm1:{}"])
def test_options_and_shell_text_are_refused_in_every_part(form):
    for text in ["-v", "-oPort", *(f"a{character}b" for character in "$`;|&<>(){}'\"\\ !*?~%\x1b")]:
        assert refusal(saved(form.format(text))).isprintable()
        assert refusal(form.format(text)).isprintable()


def test_an_ipv6_interface_cannot_carry_shell_text():
    assert "not a valid host" in refusal("fe80::1%$(id)")


def test_a_password_is_not_repeated():
    assert "secret" not in refusal("ada:secret@vm1")


@pytest.mark.parametrize(
    "pair", ["vm1,vm1", "vm1,VM1", "ada@vm1,bob@vm1", "vm1,ssh://vm1:22", "fd00::1,[fd00:0::1]"]
)
def test_a_host_named_twice_is_refused(pair):
    assert "is named twice" in refusal(pair)


def test_a_repeat_gives_both_lines():
    message = refusal(saved("vm1\nvm2\nvm1"))
    assert "hosts, line 3: vm1 is named twice (first in hosts, line 1)" in message


def test_two_ports_are_two_hosts_but_two_hosts_cannot_have_one_address():
    assert names("gate:2201,gate:2202") == ["gate:2201", "gate:2202"]
    assert "a and b both have the address 10.0.0.5" in refusal("a=10.0.0.5,b=10.0.0.5")


def test_a_value_without_hosts_is_refused_even_beside_others():
    assert "no host" in refusal()
    assert "names no host" in refusal("vm1", "")
    assert "names no host" in refusal("vm1", " , ")
    assert "hosts names no host" in refusal("vm1", saved("# none\n\n"))


@pytest.mark.parametrize("value", ["@missing", "./missing", "hosts.txt", "./", "@"])
def test_a_file_that_cannot_be_read_is_not_taken_for_a_host(value):
    assert "cannot read the file" in refusal(value)


def test_a_wrong_file_gets_a_short_message_however_large_it_is():
    assert "not text" in refusal("/dev/zero")
    assert "over 1 MiB" in refusal(saved("vm1\n" * 300_000))
    assert len(refusal(saved("{" * 1_000_000))) < 300


def test_the_manuals_file_gives_the_hosts_that_it_says():
    [text] = blocks("ssh-hosts.md", "text")
    assert [(m.name, m.address) for m in read_machines([saved(text)])] == [
        ("vm1", None),
        ("vm2:2222", None),
        ("203.0.113.7", "10.0.0.7"),
        ("203.0.113.8", "10.0.0.8"),
    ]


def test_naming_hosts_loads_no_slow_library():
    script = (
        "import sys, spmdjob.ssh.naming.host_lists, spmdjob.ssh.naming.tpu_vms; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"kubernetes", "pydantic", "rich", "yaml"} & set(loaded)
