"""Which compiled programs are kept, and where they may be used. `tests/local` runs them."""

import os

import pytest

from spmd_supervisor.hook.jax_programs import is_safe
from spmd_supervisor.protocol.programs import Shelf


@pytest.mark.parametrize(
    ("version", "platform", "processes", "env", "safe"),
    [
        ("0.10.0", "cpu", 2, {}, True),
        ("0.12.1", "cpu", 2, {}, False),
        ("0.12.1", "cpu", 1, {}, True),
        ("0.12.2", "cpu", 2, {}, True),
        ("0.12.1", "tpu", 64, {}, True),
        ("0.12.2", "gpu", 2, {}, False),
        ("0.12.2", "gpu", 1, {}, True),
        ("0.12.2", "neuron", 1, {}, False),
        ("0.9.2", "tpu", 1, {}, False),
        ("0.13.0.dev20270101", "tpu", 1, {}, False),
        ("0.12.2", "tpu", 1, {"XLA_FLAGS": "--xla_dump_to=dumps"}, False),
    ],
)
def test_programs_are_reused_only_where_a_host_may_compile_alone(
    version, platform, processes, env, safe
):
    assert is_safe(version, platform, processes, env) is safe


def test_a_program_that_was_cut_short_at_any_byte_is_not_used_and_is_replaced(tmp_path):
    shelf, program = Shelf(str(tmp_path / "kept")), os.urandom(200)
    shelf.put("key", program)
    file = tmp_path / "kept/key"
    assert file.parent.stat().st_mode & 0o077 == 0
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        assert shelf.take("key") is None
    shelf.put("key", program)
    assert shelf.take("key") == program


def test_a_full_folder_gives_up_only_what_this_attempt_has_not_used(tmp_path):
    def attempt(*, takes=(), puts=(), size=1000):
        shelf = Shelf(str(tmp_path), most_bytes=3500)
        assert all(map(shelf.take, takes))
        for key in puts:
            shelf.put(key, os.urandom(size))
        return "".join(sorted(os.listdir(tmp_path)))

    assert attempt(puts="abcd") == "abc"
    assert attempt(takes="a", puts="e") == "ace"
    assert attempt(puts="f", size=4000) == "ace"


def test_a_folder_that_cannot_be_made_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    shelf = Shelf(str(tmp_path / "file/kept"))
    shelf.put("key", b"program")
    assert shelf.take("key") is None
