"""What the user's ssh configuration says about a destination. It does not connect."""

import subprocess
from collections.abc import Sequence

from spmdjob.errors import Invalid

# A `Match exec` line may run anything.
_SECONDS = 20


def ssh_settings(destination: str, options: Sequence[str] = ()) -> dict[str, list[str]]:
    try:
        answer = subprocess.run(
            ["ssh", "-G", *options, "--", destination],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Invalid(f"cannot run ssh to read its configuration: {error}") from None
    if answer.returncode:
        raise Invalid(f"ssh cannot read its configuration: {answer.stderr.strip()}")
    settings: dict[str, list[str]] = {}
    for keyword, _, value in (line.partition(" ") for line in answer.stdout.splitlines()):
        settings.setdefault(keyword, []).append(value)
    return settings
