"""A job as a JobSet with in-place restart, on a cluster that already serves JobSets.

JobSet's agent is the container's entry point. As a sidecar it would need Kubernetes 1.35.
"""

import os
import shlex
import time

from benchmarks._faults.cluster import ClusterJob, field
from tests.cluster.client import Cluster
from tests.jobs import env

# An image that holds /in-place-restart-agent, and `cp` to bring that to the script's container.
AGENT_IMAGE = "JOBSET_AGENT_IMAGE"
_GROUP = "jobset.x-k8s.io"
_API = f"{_GROUP}/v1alpha2"


def obstacle(cluster: Cluster) -> str | None:
    if cluster.request("GET", f"/apis/{_API}")[0] != 200:
        return "the cluster does not serve JobSets"
    return None if os.environ.get(AGENT_IMAGE) else f"{AGENT_IMAGE} names no image of its agent"


class JobSet(ClusterJob):
    def start(self) -> None:
        self._let_the_agent_in()
        mount = {"name": "agent", "mountPath": "/agent"}
        copy = {"name": "agent", "image": os.environ[AGENT_IMAGE], "volumeMounts": [mount]}
        variables = env(JOBSET_NAME=self.name, WORKER_COMMAND=shlex.join(self.program.command))
        job = self.job_spec(
            f"{self.name}-hosts-0-0.{self.name}",
            {
                "command": ["/agent/in-place-restart-agent"],
                "env": [*variables, field("POD_NAME", "name")],
            },
            initContainers=[copy | {"command": ["cp", "/in-place-restart-agent", "/agent"]}],
            volumes=[{"name": "agent", "emptyDir": {}}],
            serviceAccountName=self.name,
            # What JobSet's example says with restartPolicyRules, which are alpha in 1.34.
            restartPolicy="OnFailure",
        )
        job["template"]["spec"]["containers"][0]["volumeMounts"].append(mount)
        job |= {"backoffLimit": 2**31 - 1, "podReplacementPolicy": "Failed"}
        spec = {
            "failurePolicy": {"maxRestarts": 99, "restartStrategy": "InPlaceRestart"},
            "replicatedJobs": [{"name": "hosts", "template": {"spec": job}}],
        }
        jobsets = f"/apis/{_API}/namespaces/{self.namespace.name}/jobsets"
        self.create(jobsets, apiVersion=_API, kind="JobSet", spec=spec)

    def recover(self) -> None:
        """However short the back-off, the kubelet of 1.34 looks at a delayed container again only
        after 10 s or more, or when its pod changes. So change it. No first restart is delayed."""
        faults = len(self.notes.faults())

        def nudge() -> bool:
            pods = self.pods()
            late = [p for p in pods if p["status"]["containerStatuses"][0]["restartCount"] < faults]
            change = {"metadata": {"annotations": {"nudged": str(time.time())}}}
            for name in (pod["metadata"]["name"] for pod in late):
                self.cluster.send("PATCH", f"{self.namespace.core}/pods/{name}", change)
            return not late

        if faults > 1:
            self.until(nudge)

    def _let_the_agent_in(self) -> None:
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.namespace.name}"
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]},
            {"apiGroups": [_GROUP], "resources": ["jobsets"], "verbs": ["get", "list", "watch"]},
        ]
        self.create(f"{self.namespace.core}/serviceaccounts")
        self.create(f"{rbac}/roles", rules=rules)
        self.create(
            f"{rbac}/rolebindings",
            subjects=[{"kind": "ServiceAccount", "name": self.name}],
            roleRef={"kind": "Role", "name": self.name},
        )
