"""The machines that `--ssh` names, in lists and in files.

A name ends up in ssh's arguments, and from there in the shell text of a ProxyCommand. So only
characters that mean nothing to a shell pass, and no name starts with a dash.
"""

import ipaddress
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from spmdjob.errors import Invalid
from spmdjob.ssh.naming.machine import Machine

_URI = "ssh://"
_SSH_PORT = 22
_MAX_CHARACTERS = 1 << 20
_FORM = "[USER@]HOST[:PORT][=ADDRESS]"

_NAME = re.compile(r"\w[\w.+-]*", re.ASCII)
# A directory's users have names such as ada@example.com.
_USER = re.compile(r"\w[\w.+@-]*", re.ASCII)
_IP = re.compile(r"[\da-fA-F:.]+(%\w[\w.-]*)?", re.ASCII)
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(?::([^:]*))?")
# MPI counts processes here, which the manifest does for us.
_SLOTS = re.compile(r"\s(max[-_])?slots\s*=\s*\d+\b")
# Spreadsheets write quotes, and so does Windows' echo.
_QUOTED = re.compile(r'(?<![^, ])"([^", ]+)"(?![^, ])')
# Pasted text brings zero-width spaces, and `cat` leaves a second file's byte order mark.
_INVISIBLE = re.compile("[\u200b\ufeff]")

# Lines that are written for some other program, each with the cause and the fix.
_OTHER_FORMATS = {
    r"^\[[a-z_][\w-]*(:vars|:children)?\]$|\bansible_\w+": (
        "is from an Ansible inventory: list the hosts alone, as USER@HOST:PORT"
    ),
    r"^(\$ )?ssh ": "is a command: write the host alone, as USER@HOST:PORT",
    r"^(Host|HostName|Include|Match) [^\d]": (
        "is a heading, or from ssh's configuration: list the hosts alone. "
        "The names in ~/.ssh/config work as hosts"
    ),
    r"[\w.-]\[\d+[-,:]|\{\w+(\.\.|,)|\d\.\d+-[\d.]+$|\w\*": (
        "is a range: name each host, or let the shell do it, as in --ssh=vm{0..3}"
    ),
    r"^([-*•]|\d+[.)]) ": "starts with a list's marker: remove it",
}


class _Unreadable(Exception):
    """What is wrong with a line, and the fix. The caller knows where the line is."""


@dataclass(frozen=True)
class _Entry:
    user: str | None
    host: str
    port: int | None
    address: str | None

    def machine(self) -> Machine:
        destination = f"{self.user}@{self.host}" if self.user else self.host
        if self.port is None:
            return Machine(self.host, destination, address=self.address)
        return Machine(
            f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}",
            destination,
            options=("-p", str(self.port)),
            address=self.address,
            login=f"ssh -p {self.port} {destination}",
        )


def read_machines(values: Sequence[str]) -> list[Machine]:
    """The machines in the order given. Each value is a list with commas, or a file."""
    placed = [one for value in values for one in _read_value(value)]
    if not placed:
        raise Invalid("no host is named: give --ssh vm1,vm2, or --ssh @FILE")
    _refuse_repeats(placed)
    return [entry.machine() for _, entry in placed]


def _read_value(value: str) -> list[tuple[str, _Entry]]:
    if value.startswith("@") or ("/" in value and "://" not in value):
        return _read_file(value.removeprefix("@"))
    if os.path.isfile(value):
        try:
            return _read_file(value)
        except Invalid as error:
            raise Invalid(f"{error}. If {value} is a host, write {_URI}{value}") from None
    # No domain ends so, and ssh would only say that it cannot resolve the name.
    if value.endswith((".txt", ".csv")):
        return _read_file(value)
    placed = [one for line in value.splitlines() for one in _read_line("--ssh", line, False)]
    if not placed:
        raise Invalid(f"--ssh {value!r} names no host: give --ssh vm1,vm2, or --ssh @FILE")
    return placed


def _read_file(path: str) -> list[tuple[str, _Entry]]:
    try:
        # Hosts are ASCII, so a comment's encoding does not matter.
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise Invalid(
            f"--ssh: cannot read the file {path!r}: {error.strerror}. "
            "Give a file with one host on each line, or hosts with commas between them"
        ) from None
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise Invalid(
            f"{path}, line {number}: it has zero bytes, so it is UTF-16 or not text: "
            "save the list of hosts as plain UTF-8"
        )
    if len(text) > _MAX_CHARACTERS:
        raise Invalid(f"{path} is over 1 MiB: give a file with one host on each line")
    placed = [
        one
        for number, line in enumerate(text.split("\n"), 1)
        for one in _read_line(f"{path}, line {number}", line, True)
    ]
    if not placed:
        raise Invalid(f"{path} names no host: write one on each line")
    return placed


def _read_line(place: str, line: str, in_file: bool) -> list[tuple[str, _Entry]]:
    try:
        return [(place, _entry(text)) for text in _split(line, in_file)]
    except _Unreadable as error:
        raise Invalid(f"{place}: {error}") from None


def _split(line: str, in_file: bool) -> Iterator[str]:
    """Each of the line's hosts, as one word."""
    line = _INVISIBLE.sub("", line.partition("#")[0] if in_file else line)
    line = " ".join(_SLOTS.sub("", line).split())
    for pattern, complaint in _OTHER_FORMATS.items():
        if re.search(pattern, line):
            raise _Unreadable(f"{_shown(line)} {complaint}")

    # gcloud's --format=value(...) prints a list of addresses so.
    if all(map(_is_ip, line.split(";"))):
        line = line.replace(";", ",")
    line = _QUOTED.sub(r"\1", re.sub(" ?= ?", "=", line))
    fields = [words for field in line.split(",") if (words := field.split())]
    match fields:
        case [[host], [address]] if in_file and _is_ip(address) and not _is_ip(host):
            raise _Unreadable(
                f"{_shown(line)} may be two hosts, or a host and its address: "
                f"give each a line, or write {_shown(f'{host}={address}')}"
            )
    for words in fields:
        match words:
            case [host]:
                yield host
            case [host, address] if in_file and _is_ip(address) and "=" not in host:
                yield f"{host}={address}"
            case [address, name, *_] if _is_ip(address) and _is_name(name):
                raise _Unreadable(
                    f"{_shown(line)} has the address first, as in /etc/hosts: "
                    f"write {address} to connect to the address, or {name}={address} to "
                    "connect to the name"
                )
            case _:
                raise _Unreadable(
                    f"{_shown(' '.join(words))} has several words: write each host as {_FORM}, "
                    "with a comma or a new line between hosts"
                    + (", and # before a comment" if in_file else "")
                )


def _entry(text: str) -> _Entry:
    if text.startswith("-"):
        raise _Unreadable(f"{_shown(text)} is an option: put ssh's options in ~/.ssh/config")
    target, stated, address = text.partition("=")
    is_uri = target.startswith(_URI)
    if is_uri:
        target = target.removeprefix(_URI).removesuffix("/")
    if "/" in target:
        raise _Unreadable(
            f"{_shown(text)} is not a host: write {_FORM}, and give a file an --ssh of its own"
        )
    user, at, host = target.rpartition("@")
    if at and not _USER.fullmatch(user):
        # Not shown, since what follows a colon is a password.
        raise _Unreadable(
            f"the user before {_shown('@' + host)} must be letters, digits and . _ - + @, with "
            "no dash first: set any other name with User in ~/.ssh/config"
        )
    port = None
    if parts := _HOST_AND_PORT.fullmatch(host):
        host, port = parts.groups()
    return _Entry(
        user or None,
        _host(host, text, "host"),
        None if port is None else _port(port, text, is_uri),
        _host(address, text, "address") if stated else None,
    )


def _host(host: str, text: str, role: str) -> str:
    if _is_ip(bare := host[1:-1] if host.startswith("[") and host.endswith("]") else host):
        return str(ipaddress.ip_address(bare))
    if _is_name(host):
        return host
    if not host:
        raise _Unreadable(f"{_shown(text)} has no {role}: write {_FORM}")
    if re.fullmatch(r"[\d.]+", host):
        fix = "an IPv4 address is four numbers up to 255, with no leading zeros"
    elif ":" in host and role == "address":
        fix = "give an IP address or a name, with no port"
    elif ":" in host:
        fix = "write HOST:PORT, or [ADDRESS]:PORT for IPv6"
    else:
        fix = "a name has only the ASCII letters, digits and . _ - +, with no dash or dot first"
    within = "" if host == text else f" in {_shown(text)}"
    raise _Unreadable(f"{_shown(host)}{within} is not a valid {role}: {fix}")


def _port(port: str, text: str, is_uri: bool) -> int:
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise _Unreadable(
            f"the port in {_shown(text)} must be a number from 1 to 65535: "
            "correct it, or remove the colon"
        )
    if int(port) < _SSH_PORT and not is_uri:
        raise _Unreadable(
            f"the :{port} in {_shown(text)} looks like MPI's count of processes, which the "
            f"manifest gives: remove it, or write {_URI}{text} if it is sshd's port"
        )
    return int(port)


def _is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    # Python takes any text for an IPv6 address's interface.
    return bool(_IP.fullmatch(text))


def _is_name(text: str) -> bool:
    # The resolver reads 4 as 0.0.0.4, and 010.0.0.1 as 8.0.0.1.
    return bool(_NAME.fullmatch(text)) and not re.fullmatch(r"[\d.]+", text)


def _shown(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _refuse_repeats(placed: Sequence[tuple[str, _Entry]]) -> None:
    hosts: dict[tuple[str, int], str] = {}
    addresses: dict[str, str] = {}
    for place, entry in placed:
        name = entry.machine().name
        key = (entry.host.lower(), entry.port or _SSH_PORT)
        if key in hosts:
            first = "" if hosts[key] == place else f" (first in {hosts[key]})"
            raise Invalid(
                f"{place}: {name} is named twice{first}: a machine is one host, so remove one"
            )
        hosts[key] = place
        if entry.address is None:
            continue
        if (other := addresses.setdefault(entry.address.lower(), name)) != name:
            raise Invalid(
                f"{place}: {other} and {name} both have the address {entry.address}: "
                "give each its own"
            )
