"""Local mode hides Gloo's announcements, however its threads mix them."""

import pytest

from spmdjob.cli.local_output import _GlooChatter

BEGUN = (
    b"[Gloo] Rank 3 is connected to 15 peer ranks. Expected number of connected peer ranks is : "
)


@pytest.mark.parametrize(
    "chatter", [[BEGUN + b"15"], [BEGUN * 3 + b"15", b"15", b"15"], [BEGUN * 2 + b"1515", b""]]
)
def test_all_of_an_announcement_is_hidden_and_none_of_the_scripts_own_numbers(chatter):
    own, seen = [b"7", b"", b"step 1"], _GlooChatter()
    assert [line for line in own + chatter + own if not seen.includes(line)] == own + own
