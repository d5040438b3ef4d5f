"""A pod keeps the supervisor that it was made with, and an operator may be rolled back."""

import json

from spmd_supervisor.protocol import wire
from tests.stored import as_far_as, every_sample


def lines_of(sample):
    return [line.split(" ", 1) for line in sample.read_text().splitlines()]


@every_sample("wire.txt")
def test_every_message_is_read_whole_and_written_back_under_the_same_names(sample):
    _, *messages = lines_of(sample)
    assert {kind for kind, _ in messages} == {"Challenge", "Answer", "Welcome", "Order", "Report"}
    for kind, text in messages:
        written = wire.encode(wire.decode(getattr(wire, kind), text.encode()))
        assert as_far_as(json.loads(text), json.loads(written)) == json.loads(text)


@every_sample("wire.txt")
def test_both_sides_of_the_handshake_give_the_same_proofs(sample):
    credentials, challenge, answer, welcome = (json.loads(text) for _, text in lines_of(sample)[:4])
    prove = wire.Credentials(**credentials).prove
    assert prove(wire.Answer, challenge["nonce"]) == answer["proof"]
    assert prove(wire.Welcome, answer["nonce"]) == welcome["proof"]
