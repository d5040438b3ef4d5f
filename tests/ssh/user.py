"""Someone at the laptop who types spmdjob's commands, and the scripts that they run."""

import json
import re
import textwrap

from tests import jobs

STEPS = {"stepPattern": r"step (\d+)"}
# Far more than anything here takes. It only bounds a failing test.
_PATIENCE_SECONDS = 180
_OUR_TRACEBACK = re.compile(r'File ".*/(spmdjob|spmd_supervisor/host)/')


def script(body):
    """As `tests.jobs.script`, but in the shared folder. `work` is where it was started."""
    return jobs.script(
        "work = os.getcwd(); os.chdir(os.environ['MARKS'])\n" + textwrap.dedent(body)
    )


# Its child leaves the session, ignores SIGTERM, and would outlive it.
LEAVES_AN_ORPHAN = """subprocess.run(["setsid", "sh", "-c", "trap '' TERM; sleep 10000 &"])\n"""


def trainer(first=""):
    """It makes steps until the mark `end`, raises at `crash.ATTEMPT.HOST`, and saves on SIGTERM."""
    saving = """
        def save(*_):
            touch(f"saved.{attempt}.{host}")
            os._exit(0)
        signal.signal(signal.SIGTERM, save)
    """
    loop = """
        say(f"host {host} begins attempt {attempt}")
        touch(f"up.{attempt}.{host}")
        step = 1000 * attempt
        while not os.path.exists("end"):
            if os.path.exists(f"crash.{attempt}.{host}"): raise ValueError("a bad row")
            say("step", step := step + 1)
            with open(f"steps.{host}", "a") as steps: steps.write(".")
            time.sleep(0.1)
        say(f"host {host} is done")
    """
    return script("\n".join(map(textwrap.dedent, (saving, first, loop))))


class Command:
    """One `spmdjob` process."""

    def __init__(self, laptop, arguments, path, **options):
        self._output, self._errors = path.with_suffix(".out"), path.with_suffix(".err")
        with self._output.open("wb") as output, self._errors.open("wb") as errors:
            streams = {"stdout": output, "stderr": errors}
            self.process = laptop.start(*arguments, start_new_session=True, **streams, **options)

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    @property
    def log(self):
        return self._errors.read_text(errors="replace") + self.output

    @property
    def json(self):
        return json.loads(self.output)

    @property
    def status(self):
        return self.json["status"]

    def prints(self, words):
        def has_printed():
            has_ended = self.process.poll() is not None
            assert words in self.log or not has_ended, self.log
            return words in self.log

        jobs.eventually(has_printed, _PATIENCE_SECONDS, lambda: self.log)

    def ends(self, code=0):
        def has_ended():
            return self.process.poll() is not None

        jobs.eventually(has_ended, _PATIENCE_SECONDS, lambda: self.log, pause=0.02)
        assert self.process.returncode == code, self.log
        assert not _OUR_TRACEBACK.search(self.log), self.log
        return self


class User:
    def __init__(self, rig):
        self.rig, self.hosts, self.marks = rig, rig.hosts, rig.shared
        self.folder = rig.laptop.home
        self._commands = []

    def start(self, *arguments, env=None, program="spmdjob"):
        path = self.folder / f"command-{len(self._commands)}"
        command = Command(self.rig.laptop, [program, *arguments], path, cwd=self.folder, env=env)
        self._commands.append(command)
        return command

    def do(self, *arguments, code=0, env=None):
        return self.start(*arguments, env=env).ends(code)

    def write_job(self, name="job", env=(), **spec):
        """Unless the spec says otherwise, it is a `trainer` on all the hosts."""
        shape = {} if {"slices", "accelerator"} & set(spec) else {"hosts": len(self.hosts)}
        variables = [*jobs.env(MARKS=str(self.marks)), *env]
        spec = shape | {"command": trainer(), "progress": STEPS, "env": variables} | spec
        (self.folder / f"{name}.yaml").write_text(json.dumps(jobs.manifest(name, **spec)))
        return f"{name}.yaml"

    def run(self, *flags, on=None, **spec):
        hosts = ["--ssh", on or self.rig.names]
        return self.start("run", self.write_job(**spec), *hosts, "--json", *flags)

    def status(self):
        return self.do("status", "job", "--json").status

    def until(self, probe):
        def explain():
            logs = [command.log[-3000:] for command in self._commands[-4:]]
            running = [(host.name, host.processes()) for host in self.hosts if host.is_on]
            return "\n-----\n".join([*logs, str(running)])

        return jobs.eventually(probe, _PATIENCE_SECONDS, explain, pause=0.05)

    def mark(self, name):
        (self.marks / name).touch()

    def marked(self, pattern):
        return sorted(path.name for path in self.marks.glob(pattern))

    def sees_attempt(self, attempt, hosts=None):
        self.until(lambda: len(self.marked(f"up.{attempt}.*")) == (hosts or len(self.hosts)))

    def sees_steps(self, count=5):
        """Every host makes so many more."""

        def made():
            paths = [self.marks / f"steps.{host}" for host in range(len(self.hosts))]
            return [path.stat().st_size if path.exists() else 0 for path in paths]

        before = made()
        self.until(lambda: all(b >= a + count for a, b in zip(before, made(), strict=True)))

    def sees_no_script_on(self, host):
        self.until(lambda: not scripts(host))

    def elsewhere(self):
        """The environment of another laptop, which has no notes of any job."""
        return {"XDG_STATE_HOME": str(self.folder / "another laptop")}

    def sees_nothing_running(self):
        computers = [self.rig.laptop, *(host for host in self.hosts if host.is_on)]
        self.until(lambda: not any(computer.processes() for computer in computers))


def scripts(host):
    return {process.pid for process in host.processes() if "host, attempt = " in process.command}


def brief(failure):
    return failure["kind"], failure["reason"], failure.get("node")


def about(host, message):
    """The lines of a message that name the host."""
    return "\n".join(line for line in message.splitlines() if host.name in line)
