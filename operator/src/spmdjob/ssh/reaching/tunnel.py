"""One `ssh` process, and the agent at its other end. Requests share it, and never wait in line.

The remote shell sees a fixed command. All that is the user's, or secret, travels on standard input.
"""

import asyncio
import contextlib
import itertools
import json
import os
import shlex
import signal
from collections.abc import Callable
from typing import Any, Self

from spmd_supervisor.host import boot, frames
from spmdjob.errors import ClusterError
from spmdjob.ssh.naming.machine import Machine
from spmdjob.ssh.reaching import release, troubles
from spmdjob.ssh.reaching.troubles import Trouble

# Nothing here bears on host keys. Many hosts cannot all prompt, nor all forward one port, and a
# connection that others had come to share could not be ended. Its errors are needed, and no more.
_OPTIONS = (
    "LogLevel=ERROR",
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "RemoteCommand=none",
)
_CONNECT_SECONDS, _LOGIN_SECONDS, _INSTALL_SECONDS = 10, 30, 300
_EXIT_SECONDS = 1
# What a login prints comes before it. The command line, which a shell may echo, does not have it.
_MARKER = b"spmdjob has arrived\n"
_LOADER = (
    'import sys;print("spmdjob","has","arrived");sys.stdout.flush();exec(sys.stdin.buffer.read({}))'
)
_CHUNK = 64 * 1024
_LONGEST_FRAME = 16 * 2**20
_STDERR_KEPT = 8 * 1024

Reply = tuple[Any, bytes]


class HostError(ClusterError):
    """A host has refused a request. The message follows its name."""


class Unreachable(HostError):
    def __init__(self, trouble: Trouble) -> None:
        super().__init__(str(trouble))
        self.trouble = trouble


def command_line(machine: Machine, python: str, *, shared: bool) -> list[str]:
    """A `shared` connection may go through one that the user has open."""
    options = [
        *_OPTIONS,
        f"ConnectTimeout={_CONNECT_SECONDS}",
        *["ControlPath=none"] * (not shared),
    ]
    loader = _LOADER.format(len(release.boot_source()))
    remote = shlex.join([python, "-I", "-S", "-c", loader, release.digest()])
    flags = (word for option in options for word in ("-o", option))
    return ["ssh", "-T", *flags, *machine.options, "--", machine.destination, remote]


class Tunnel:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process, self._to, self._from = process, process.stdin, process.stdout
        self._stderr = b""
        self._reading_stderr = asyncio.create_task(self._keep_stderr(process.stderr))
        self._ids, self._sending = itertools.count(), asyncio.Lock()
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._lost: Unreachable | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, machine: Machine, python: str, *, shared: bool) -> Self:
        """Raises Unreachable."""
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *command_line(machine, python, shared=shared),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                limit=_LONGEST_FRAME,
                # Away from the terminal's Ctrl-C, since an orderly stop needs the connection.
                start_new_session=True,
            )
        except OSError as error:
            fix = "install OpenSSH's client" if isinstance(error, FileNotFoundError) else ""
            raise Unreachable(Trouble(f"cannot run ssh here: {error.strerror}", fix)) from None
        tunnel = cls(process)
        try:
            await tunnel._boot()
        except (EOFError, OSError, ValueError, asyncio.LimitOverrunError) as error:
            code = await tunnel.close()
            code = None if isinstance(error, TimeoutError) else code
            said = tunnel._stderr.decode(errors="replace")
            raise Unreachable(troubles.of_ssh(machine, python, code, said)) from None
        except BaseException:
            await tunnel.close()
            raise
        return tunnel

    async def call(self, op: str, data: bytes = b"", /, **arguments: object) -> Reply:
        """Raises HostError."""
        if self._lost:
            raise self._lost
        number, reply = next(self._ids), asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        # In a task of its own, so that a caller who gives up leaves no half of a frame.
        sending = asyncio.create_task(self._send({"id": number, "op": op, "args": arguments}, data))
        self._tasks.add(sending)
        sending.add_done_callback(self._tasks.discard)
        try:
            return await reply  # type: ignore[no-any-return]
        finally:
            del self._waiting[number]

    async def follow(self, see: Callable[[Any], None]) -> Trouble:
        """Takes in what the agent sends, until the connection is lost."""
        beating = asyncio.create_task(self._keep_beating())
        trouble = Trouble("the connection was closed")
        try:
            while True:
                text_bytes, data_bytes = frames.SIZES.unpack(await self._read(frames.SIZES.size))
                fields = json.loads(await self._read(text_bytes))
                self._take(fields, await self._read(data_bytes), see)
        except TimeoutError:
            trouble = Trouble("no answer")
        except (EOFError, OSError):
            pass
        except (ValueError, KeyError, TypeError):
            trouble = Trouble("something else on the host wrote to the connection")
        finally:
            beating.cancel()
            self._lost = Unreachable(trouble)
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_exception(self._lost)
        return trouble

    async def close(self) -> int | None:
        """Returns the exit code of `ssh`, or None if it had to be killed."""
        self._to.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await self._from.read()
                await self._process.wait()
                await self._reading_stderr
        if (code := self._process.returncode) is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With its proxy.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        self._reading_stderr.cancel()
        return code

    async def _boot(self) -> None:
        async with asyncio.timeout(_LOGIN_SECONDS):
            await self._from.readuntil(_MARKER)
            self._to.write(release.boot_source())
            answer = await self._line()
        if answer == boot.WANTS_THE_RUNTIME:
            async with asyncio.timeout(_INSTALL_SECONDS):
                self._to.write(b"%d\n%s" % (len(release.archive()), release.archive()))
                answer = await self._line()
        if answer != boot.READY:
            raise Unreachable(Trouble(answer.removeprefix(boot.PROBLEM)[:400]))

    async def _line(self) -> str:
        return (await self._from.readuntil(b"\n")).decode(errors="replace").rstrip()

    def _take(self, fields: dict[str, Any], data: bytes, see: Callable[[Any], None]) -> None:
        if "sight" in fields:
            see(fields["sight"])
        elif (reply := self._waiting.get(fields["id"])) and not reply.done():
            if "error" in fields:
                reply.set_exception(HostError(str(fields["error"])[:400]))
            else:
                reply.set_result((fields["result"], data))

    async def _read(self, count: int) -> bytes:
        if count > _LONGEST_FRAME:
            raise ValueError
        data = bytearray()
        while len(data) < count:
            async with asyncio.timeout(frames.CONTROLLER_PATIENCE_SECONDS):
                chunk = await self._from.read(count - len(data))
            if not chunk:
                raise EOFError
            data += chunk
        return bytes(data)

    async def _send(self, fields: dict[str, Any], data: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # `follow` finds that out too.
            async with self._sending:
                pieces = (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
                for piece in itertools.chain([frames.head(fields, len(data))], pieces):
                    if self._to.is_closing():
                        return
                    self._to.write(piece)
                    await self._to.drain()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(frames.BEAT_SECONDS)
            await self._send({})

    async def _keep_stderr(self, stream: asyncio.StreamReader) -> None:
        while chunk := await stream.read(_CHUNK):
            self._stderr = (self._stderr + chunk)[-_STDERR_KEPT:]
