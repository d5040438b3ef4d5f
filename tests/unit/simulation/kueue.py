"""A queue that holds at most one ticket, and admits it when it pleases."""

from dataclasses import replace

from spmdjob.decide.capacity.queueing import QueueAction
from spmdjob.decide.world import Ticket

_CHANGES = {
    QueueAction.GIVE_QUOTA_BACK: {"has_quota": False, "admitted": False, "hosts_up": False},
    QueueAction.SAY_HOSTS_UP: {"hosts_up": True},
    QueueAction.SAY_HOSTS_DOWN: {"hosts_up": False},
    QueueAction.SAY_FINISHED: {"finished": True},
}


class Kueue:
    def __init__(self, chance):
        self._chance = chance
        # Each change makes a new object, so `is` tells a stale copy as a resourceVersion does.
        self.ticket = None
        self.evictions = 0

    @property
    def holds_quota(self):
        return self.ticket is not None and self.ticket.has_quota and not self.ticket.finished

    def tick(self):
        ticket = self.ticket
        if ticket is None or ticket.finished or ticket.admitted or self._chance.random() > 0.3:
            return
        if ticket.has_quota:  # An admission check has passed.
            self.ticket = replace(ticket, admitted=not ticket.evicted)
        else:
            self.ticket = replace(ticket, has_quota=True, evicted=False)

    def evict(self):
        if self.holds_quota:
            self.ticket = replace(self.ticket, evicted=True)

    def carry_out(self, action, seen):
        """`seen` is the operator's copy of the ticket."""
        if action is QueueAction.JOIN:
            self.ticket = self.ticket or Ticket()
        elif seen is self.ticket:
            self.evictions += action is QueueAction.GIVE_QUOTA_BACK
            leaves = action is QueueAction.LEAVE
            self.ticket = None if leaves else replace(seen, **_CHANGES[action])
