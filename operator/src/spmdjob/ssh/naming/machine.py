"""One machine, as the user's `ssh` reaches it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    # What messages call it.
    name: str
    # What `ssh` is given: these options, then `--`, then the destination.
    destination: str
    options: tuple[str, ...] = ()
    # Where the other hosts reach it, if the user has said so. No other address is then tried.
    address: str | None = None
    # Addresses that the cloud has given it, to be tried in this order.
    known_addresses: tuple[str, ...] = ()
    # For a worker of a TPU VM: that VM's name, and its type, such as v3-8.
    tpu_vm: str | None = None
    accelerator: str | None = None
    # The command with which the user logs in by hand, if that is not `ssh DESTINATION`.
    login: str | None = None
