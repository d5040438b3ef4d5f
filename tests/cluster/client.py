"""The tests' way into the cluster: kubectl for what a user does, and cheap requests for looking."""

import contextlib
import ctypes
import http.client
import json
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.cluster.labels import in_v5e_8, relabel
from tests.jobs import eventually, manifest
from tests.kubernetes_requests import Requests
from tests.testcluster import images, pki
from tests.testcluster.commands import module, namespace_init, run
from tests.testcluster.layout import CONTROL_PLANE, ROOT, RUN, SHARED, TPU_NODES, TPU_POOL_LABELS
from tests.testcluster.lifecycle import OPERATOR_NAMESPACE

_CLONE_NEWNET = 0x40000000


def _enter_network():
    with open(f"/proc/{namespace_init('cluster')}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter the cluster's network")


class Cluster(Requests):
    def __init__(self):
        # One thread lives in the cluster's network. The rest of the test run stays outside.
        self._inside = ThreadPoolExecutor(1, initializer=_enter_network)
        self._tls = ssl.create_default_context(cafile=pki.CA)
        self._tls.load_cert_chain(pki.certificate("admin"), pki.key("admin"))

    def inside(self, function, *arguments):
        return self._inside.submit(function, *arguments).result()

    def request(self, method, path, body=None):
        """The status, and the answer as text."""
        return self.inside(self._request, method, path, body)

    def _request(self, method, path, body):
        connection = http.client.HTTPSConnection(CONTROL_PLANE, 6443, context=self._tls, timeout=60)
        return self.exchange(connection, method, path, body)

    def run(self, *command, **options):
        return run(RUN, *command, cwd=ROOT, **options)

    def attempt(self, *command, **options):
        words = [str(word) for word in (RUN, *command)]
        return subprocess.run(words, capture_output=True, text=True, check=False, **options)

    def kill(self, daemon):
        self.run(*module("", "kill", daemon))

    def start(self, daemon):
        self.run(*module("", "start", daemon))

    @contextlib.contextmanager
    def two_host_pools(self):
        """The four TPU nodes, relabelled as two pools of v5e-8. Gives the spec of a job for one."""
        names = [node.name for node in TPU_NODES]
        relabel(self, {name: in_v5e_8(f"v5e-8-{index // 2}") for index, name in enumerate(names)})
        try:
            yield {"accelerator": "v5e-8", "devicesPerHost": 4}
        finally:
            relabel(self, dict.fromkeys(names, TPU_POOL_LABELS))

    def operators(self):
        return self.get(f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods")["items"]

    def leader(self):
        leases = f"/apis/coordination.k8s.io/v1/namespaces/{OPERATOR_NAMESPACE}/leases"
        return self.get(f"{leases}/spmdjob")["spec"].get("holderIdentity")

    def signal_container(self, pod, container, name):
        """From its node, since nothing inside a container can kill or stop its PID 1."""
        (status,) = (s for s in pod["status"]["containerStatuses"] if s["name"] == container)
        identity = status["containerID"].removeprefix("containerd://")
        node = pod["spec"]["nodeName"]
        self.run(*module("", "ctr", node, "tasks", "kill", f"--signal={name}", identity))


class Namespace:
    """One test's jobs, and a folder that all their pods see as their working directory."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.folder = SHARED / name
        self.folder.mkdir()
        self.folder.chmod(0o777)
        self.core = f"/api/v1/namespaces/{name}"
        self.jobs = f"/apis/spmdjob.dev/v1alpha1/namespaces/{name}/spmdjobs"
        cluster.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        eventually(lambda: cluster.get(f"{self.core}/serviceaccounts/default"))

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", f"--namespace={self.name}", *arguments, **options)

    def template(self, main=None, **pod):
        shared = {"name": "shared", "hostPath": {"path": str(self.folder)}}
        mount = {"name": "shared", "mountPath": "/shared"}
        main = {"name": "main", "workingDir": "/shared", "volumeMounts": [mount]} | (main or {})
        lists = {"containers": [main], "volumes": [shared]}
        return {"spec": pod | {key: [*ours, *pod.get(key, [])] for key, ours in lists.items()}}

    def submit(self, name="job", labels=None, **spec):
        job = manifest(name, **{"image": images.PYTHON, "template": self.template()} | spec)
        job["metadata"]["labels"] = labels
        self.cluster.send("POST", self.jobs, job)
        return self.job(name)

    def job(self, name):
        return Job(self, name)

    def items(self, plural):
        return self.cluster.get(f"{self.core}/{plural}")["items"]

    def remove(self):
        self.cluster.send("DELETE", self.jobs)
        # One second, not none: the next test needs the kubelets to have freed the chips.
        eventually(
            lambda: (
                not self.cluster.send("DELETE", f"{self.core}/pods?gracePeriodSeconds=1")["items"]
            )
        )


class Job:
    def __init__(self, namespace, name):
        self._namespace, self._cluster, self.name = namespace, namespace.cluster, name
        self.path = f"{namespace.jobs}/{name}"

    @property
    def status(self):
        return self._cluster.get(self.path).get("status", {})

    def patch(self, **spec):
        self._cluster.send("PATCH", self.path, {"spec": spec})

    def until(self, probe):
        return eventually(probe, explain=lambda: json.dumps(self.status, indent=1))

    def reaches(self, *phases, **fields):
        """The status, once it has one of these phases and these values. Ending otherwise fails."""

        def probe():
            status = self.status
            wanted = not phases or status.get("phase") in phases
            if wanted and all(status.get(key) == value for key, value in fields.items()):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), json.dumps(status, indent=1)
            return None

        return self.until(probe)

    def says(self, words):
        return self.until(lambda: words in (status := self.status).get("message", "") and status)

    def pods(self):
        """By the end of their names, such as 0-1."""
        selected = f"{self._namespace.core}/pods?labelSelector=spmdjob.dev/job={self.name}"
        pods = self._cluster.get(selected)["items"]
        return {pod["metadata"]["name"].removeprefix(f"{self.name}-"): pod for pod in pods}

    def uids(self):
        return {host: pod["metadata"]["uid"] for host, pod in self.pods().items()}

    def objects(self, *plurals):
        """The UIDs of the job's objects of these kinds, by path."""
        folders = (f"{self._namespace.core}/{plural}" for plural in plurals)
        selected = f"?labelSelector=spmdjob.dev/job={self.name}"
        return {
            f"{folder}/{item['metadata']['name']}": item["metadata"]["uid"]
            for folder in folders
            for item in self._cluster.get(folder + selected)["items"]
        }

    def pod_path(self, host):
        return f"{self._namespace.core}/pods/{self.name}-{host}"

    def evict(self, host):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        eviction["metadata"] = {"name": f"{self.name}-{host}"}
        self._cluster.send("POST", f"{self.pod_path(host)}/eviction", eviction)

    def log(self, host):
        status, text = self._cluster.request("GET", f"{self.pod_path(host)}/log?container=main")
        return text if status == 200 else ""

    def events(self):
        events = self._namespace.items("events")
        ours = [e for e in events if e["involvedObject"]["name"] == self.name]
        return {event["reason"]: event["message"] for event in ours}

    def frees_its_chips(self):
        """Only then are its logs sure to be whole. Its status may end before they are written."""
        ended = ("Succeeded", "Failed")
        self.until(lambda: all(pod["status"]["phase"] in ended for pod in self.pods().values()))
