"""What the controller and an agent say to each other: a JSON object, and then any raw bytes.

    controller  {"id", "op", "args"}          a request; {} only says that it is still there
    agent       {"id", "result" or "error"}   in any order
    agent       {"sight"}                     how the job stands here, on each change and steadily

Both ends are of one release, since the controller brings its own agent.
"""

from __future__ import annotations

import json
import struct
from typing import Any

SIZES = struct.Struct("!II")
BEAT_SECONDS = 2
# Each end gives the other up after this long. The agent waits longer, since its going lets another
# controller take over.
CONTROLLER_PATIENCE_SECONDS, AGENT_PATIENCE_SECONDS = 15, 20


class Refused(Exception):
    """The host will not do what was asked. The message follows its name in a sentence."""


def head(fields: dict[str, Any], data_bytes: int = 0) -> bytes:
    text = json.dumps(fields, separators=(",", ":")).encode()
    return SIZES.pack(len(text), data_bytes) + text
