"""The `spmdjob` command, run as the least account that examples/ci/rbac.yaml allows."""

import json
import os
import subprocess

from spmdjob.client import Client
from tests.jobs import eventually, manifest
from tests.testcluster import images, pki
from tests.testcluster.layout import CONTROL_PLANE, ROOT, RUN

ACCOUNT = "spmdjob-submitter"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class Submitter:
    def __init__(self, namespace, folder):
        self.namespace, self.folder, self._started = namespace, folder, []
        namespace.kubectl("apply", "-f", ROOT / "examples/ci/rbac.yaml")
        token = namespace.kubectl("create", "token", ACCOUNT).strip()
        servers = {"test": f"https://{CONTROL_PLANE}:6443", "closed": f"https://{CONTROL_PLANE}:1"}
        context = {"user": ACCOUNT, "namespace": namespace.name}
        config = {
            "current-context": "test",
            "contexts": [{"name": n, "context": context | {"cluster": n}} for n in servers],
            "clusters": [
                {"name": n, "cluster": {"server": server, "certificate-authority": str(pki.CA)}}
                for n, server in servers.items()
            ],
            "users": [{"name": ACCOUNT, "user": {"token": token}}],
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def write(self, name="job", **spec):
        spec = {"image": images.PYTHON, "template": self.namespace.template()} | spec
        (self.folder / f"{name}.yaml").write_text(json.dumps(manifest(name, **spec)))
        return f"{name}.yaml"

    def start(self, *arguments, program=("spmdjob",), stdout=None):
        command = Command(self, [*program, *arguments], len(self._started), stdout)
        self._started.append(command)
        return command

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).ends(code)

    def client(self):
        # Its thread is born in the cluster's network, and stays there.
        return self.namespace.cluster.inside(lambda: Client(kubeconfig=self.kubeconfig))

    def amend_rules(self, change):
        role = f"{_RBAC}/namespaces/{self.namespace.name}/roles/{ACCOUNT}"
        rules = change(self.namespace.cluster.get(role)["rules"])
        self.namespace.cluster.send("PATCH", role, {"rules": rules})

    def close(self):
        for command in self._started:
            command.signal(9)
            command.process.wait()


class Command:
    def __init__(self, submitter, words, number, stdout):
        self._files = [submitter.folder / f"{number}.{stream}" for stream in ("out", "err")]
        words = [RUN, "env", f"KUBECONFIG={submitter.kubeconfig}", "TERM=xterm", *words]
        with self._files[0].open("wb") as out, self._files[1].open("wb") as err:
            self.process = subprocess.Popen(
                list(map(str, words)), cwd=submitter.folder, stdout=stdout or out, stderr=err
            )

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    @property
    def json(self):
        return json.loads(self.out)

    def prints(self, words):
        def probe():
            ended = self.process.poll() is not None
            found = words in self.out + self.err
            assert found or not ended, self.out + self.err
            return found

        eventually(probe, explain=lambda: self.out + self.err)

    def signal(self, number):
        """To the command, which is nsenter's child."""
        if self.process.poll() is None:
            listed = ["ps", "-o", "pid=", "--ppid", str(self.process.pid)]
            for pid in subprocess.run(listed, capture_output=True, check=False).stdout.split():
                os.kill(int(pid), number)

    def ends(self, code):
        assert self.process.wait(240) == code, self.out + self.err
        assert "\nTraceback" not in f"\n{self.err}", self.err
        return self
