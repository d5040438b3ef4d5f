"""The scripts of an island's hosts, and a parent that forks them, since imports cost the most.

A host appends what it sees to `events` in its notes folder, as lines of JSON.
"""

import hashlib
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np

from spmd.islands import channel, network
from spmd.islands.group import Islands
from spmd.islands.parcels import Parcel
from spmd.islands.parts import Gift, Part


def say(kind, **fields):
    with open(Path(os.environ["SPMD_NOTES_DIR"], "events"), "a") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


def gate(name):
    path = Path(os.environ["GATES"], name)
    return int(path.read_text()) if path.exists() else -1


def pass_gate(name, number=0):
    while gate(name) < number:
        time.sleep(0.005)


def bits(*arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]


def shard(path, data, rank=0, hosts=1):
    rows, *rest = data.shape
    index = ((rank * rows, (rank + 1) * rows), *((0, size) for size in rest))
    return Part(path, (hosts * rows, *rest), index, data)


def term(island, rank, step, size):
    return np.arange(size, dtype=np.float32) % 251 * (island + 1) + step + rank / 2


def train(islands, rank, hosts, size=1000, saves=True, donates=False, overlaps=False):
    """Each step folds a mean into the state. The gate `step` lets it on, and `end` ends it."""
    state, step, asked = np.zeros(size, np.float32), 0, threading.Event()

    def save(step, state):
        islands.after_step(step, lambda: None if donates else Gift({"rank": rank}, {"w": state}))

    def start(step):
        ours = shard("w", term(islands.island, rank, step, size), rank, hosts)
        return islands.start([ours], weight=islands.island + 1)

    if saves:
        signal.signal(signal.SIGTERM, lambda *_: asked.set())
        islands.leave_when(asked.is_set, lambda: say("left", step=step))
        if handover := islands.enter():
            assert handover.extras == {"rank": rank}
            state, step = handover.buffers["w"].view(np.float32), handover.step + 1
            save(handover.step, state)
        say("entered", step=step, donor=handover and handover.donor, live=islands.live)
    ahead = None
    while True:
        pass_gate("step", step)
        if 0 <= gate("end") <= step:
            break
        mean, ahead = (ahead or start(step)).result(), None
        terms = [term(island, rank, step, size) for island in mean.islands]
        weights = [island + 1 for island in mean.islands]
        assert np.allclose(mean.arrays[0], np.average(terms, 0, weights), rtol=1e-5)
        assert mean.weight == sum(weights)
        state = state / 2 + mean.arrays[0]
        seen = {"live": mean.islands, "rounds": islands.rounds, "bits": bits(state)}
        say("step", step=step, **seen)
        if overlaps and step % 2 == 0:
            ahead = start(step + 1)
        if saves:
            save(step, state)
        step += 1
    say("shared", values=islands.share("the end", [islands.island, rank]))


def arithmetic(islands, rank, hosts):
    def of(island):
        numbers = np.random.default_rng([island, rank]).normal(size=(600, 700))
        return {
            "strided": numbers.astype(np.float32).T,
            "double": numbers[:3],
            "half": (numbers[:5] + 60000).astype(np.float16),
            "brain": numbers[:7].astype(ml_dtypes.bfloat16),
            "empty": numbers[:0].astype(np.float32),
            "few": numbers[0, :2].astype(np.float32),
        }

    def parts(leaves):
        cut = [shard(path, data, rank, hosts) for path, data in leaves.items()]
        return [*cut, Part("scalar", (), (), np.array(islands.island, np.float32)), cut[0]]

    ours = of(islands.island)
    spoilt = {path: data * np.array(np.nan, data.dtype) for path, data in ours.items()}
    cases = [((3, 0.5, 2), False), ((1, 0, 2), False), ((3, 0.5, 2), True), ((0, 0, 0), False)]
    rounds = [
        islands.start(
            parts(ours if weights[islands.island] else spoilt), weights[islands.island], bf
        )
        for weights, bf in cases
    ]
    for (weights, bfloat16), one in reversed(list(zip(cases, rounds, strict=True))):
        mean = one.result()
        assert mean.weight == sum(weights)
        shares = np.array(weights) / (sum(weights) or 1)
        for (path, data), got in zip(ours.items(), mean.arrays, strict=False):
            wanted = sum(share * of(i)[path].astype(float) for i, share in enumerate(shares))
            is_rounded = bfloat16 and data.itemsize > 2
            unit = float(ml_dtypes.finfo(ml_dtypes.bfloat16 if is_rounded else data.dtype).eps)
            assert (got.dtype, got.shape) == (data.dtype, data.shape)
            assert np.allclose(got.astype(float), wanted, rtol=unit, atol=4 * unit), path
        assert np.isclose(mean.arrays[-2], shares @ [0, 1, 2], rtol=0.01)
        assert mean.arrays[-1] is mean.arrays[0]
        say("mean", bits=bits(*mean.arrays))
    assert bits(*ours.values()) == bits(*of(islands.island).values())
    assert islands.start([]).result().weight == 3
    assert islands.rounds == 5


def quarrels(islands, rank, hosts):
    """Only the second host of island 1 is at fault."""
    is_odd, data = (islands.island, rank) == (1, 1), np.ones((2, 3), np.float32)
    usual = [shard("layer.w", data, rank, hosts)]

    def mean(parts=usual, **options):
        return lambda: islands.start(parts, **options).result()

    def at_another_step():
        islands.after_step(7 + is_odd, lambda: None)
        mean()()

    odd = {
        "tree": mean([*usual, shard("layer.extra", data, rank, hosts)]),
        "shape": mean([shard("layer.w", data[:, :2], rank, hosts)]),
        "dtype": mean([shard("layer.w", data.astype(np.float16), rank, hosts)]),
        "sharding": mean([shard("layer.w", data, 0, hosts)]),
        "bfloat16": mean(bfloat16=True),
        "weight": mean(weight=2),
        "kind": lambda: islands.share("a checkpoint", 1),
    }
    calls = {name: call if is_odd else mean() for name, call in odd.items()}
    calls["setting"] = lambda: islands.agree("a restore", {"the step": 5 + (islands.island == 1)})
    for name, call in {**calls, "round": at_another_step}.items():
        try:
            call()
        except ValueError as error:
            say(name, error=f"{type(error).__name__}: {error}")
    islands.after_step(9, lambda: None)
    say("peace", total=float(mean()().arrays[0].sum()))


def carry(islands, rank, hosts, megabytes, copies=1, bfloat16=False):
    """One mean of bytes that a wiretap can know."""
    data = np.frombuffer(b"@ABC" * (megabytes * 2**18), np.float32)
    islands.enter()
    say("entered")
    pass_gate("step")
    tracemalloc.start()
    leaves = np.split(data, [100_001, 100_004])  # So that a chunk spans several.
    parts = [shard(str(i), leaf, rank, hosts) for i, leaf in enumerate(leaves)]
    mean = islands.start(parts * copies, 1, bfloat16).result()
    peak = tracemalloc.get_traced_memory()[1]
    say("mean", peak=peak, is_right=all(np.allclose(x[::97], data[0], 0.01) for x in mean.arrays))


def relay(islands, rank, hosts, sends=True):
    """Two islands send each other a parcel of several pieces at once, before either receives."""
    other, size = 1 - islands.island, 3 * 2**20 + 1
    islands.share("the start", None)
    say("entered")
    pass_gate("step")
    if not sends:
        return
    islands.send(other, "x", Parcel([rank], [term(islands.island, rank, 0, size), np.zeros(0)]))
    if (parcel := islands.receive(other, "x")) is None:
        islands.start_over()
    head, (numbers, nothing) = parcel
    is_right = np.array_equal(numbers.view(np.float32), term(other, rank, 0, size))
    say("parcel", is_right=is_right and head == [rank] and not nothing.size)


def dial_through(port):
    """Sends each connection to another island through the test's switchboard."""
    dial, connect, current = network.Network._dial, socket.create_connection, threading.local()

    def noting_dial(self, route, *rest):
        current.island = route.to.seat.island
        dial(self, route, *rest)

    def diverted(address, seconds):
        ours = int(os.environ["SPMD_SLICE_ID"])
        if current.island == ours:
            return connect(address, seconds)
        connection = connect(("127.0.0.1", port), seconds)
        connection.sendall(f"{ours} {current.island} {address[1]}".ljust(32).encode())
        if connection.recv(1) != b"+":
            connection.close()
            raise ConnectionRefusedError
        return connection

    network.Network._dial, socket.create_connection = noting_dial, diverted


def run(script, rank, hosts, variables, port, options):
    os.environ.update(variables)
    logging.basicConfig(filename=Path(variables["SPMD_NOTES_DIR"], "log"))
    dial_through(port)
    channel.VERSION = network.VERSION = options.pop("version", channel.VERSION)
    islands = Islands(os.environ, rank, hosts)
    try:
        globals()[script](islands, rank, hosts, **options)
        error = None
    except BaseException as raised:
        logging.exception("the script failed")
        error = f"{type(raised).__name__}: {raised}"
    islands.close()
    say("exit", error=error)


if __name__ == "__main__":
    # Children are never reaped, so a number that the test signals is never another process's.
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                run(**json.loads(line))
            finally:
                os._exit(0)
        print(pid, flush=True)
    while True:
        try:
            os.wait()
        except ChildProcessError:
            break
