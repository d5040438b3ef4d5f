"""`spmdjob doctor` finds each gap, and the commands that it gives close them."""

import shlex

from tests.cluster.network import cut_off
from tests.jobs import eventually
from tests.testcluster.layout import NODES, kubeconfig

AS_ADMIN = f"--kubeconfig={kubeconfig('admin')}"


def results(command):
    return [(finding["check"], finding["result"]) for finding in command.json]


def gaps(command):
    return {finding["check"]: finding for finding in command.json if finding["result"] == "gap"}


def do_as_told(cluster, *findings):
    commands = [row for f in findings for row in f["fix"].splitlines() if row.startswith("  ")]
    assert commands
    for command in commands:
        cluster.run(*shlex.split(command))


def test_a_sound_cluster_has_no_gaps_and_is_left_as_it_was(spmdjob, namespace):
    level = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    least = spmdjob("doctor")
    assert "ok        operator  version 0.1.0 runs, from localhost/spmdjob-operator" in least.out
    assert "ok        network   the operator reached a test pod" in least.out
    assert "unchecked nodes     you may not list nodes" in least.out
    assert least.out.endswith("Found no gaps; 2 checks could not be made.\n")
    assert namespace.cluster.get(namespace.jobs)["items"] == []
    eventually(lambda: not any(map(namespace.items, ["pods", "services", "secrets"])))


def test_the_commands_that_it_gives_close_the_gaps(spmdjob, namespace, cluster):
    spmdjob.amend_rules(lambda rules: [])
    namespace.kubectl("create", "quota", "chips", "--hard=requests.google.com/tpu=8")
    file = spmdjob.write(accelerator="v5e-16")
    flags = ["doctor", file, "--no-probe", "--json", f"--namespace={namespace.name}"]
    nobody, admin, too_large, refused = (
        spmdjob.start(*flags),
        spmdjob.start(*flags, AS_ADMIN),
        spmdjob.start(*flags, AS_ADMIN, "--set=slices=3"),
        spmdjob.start(*flags, AS_ADMIN, "--set=template.spec.serviceAccountName=absent"),
    )
    assert list(gaps(nobody.ends(3))) == ["rights"]
    assert list(gaps(admin.ends(3))) == ["quota"]
    assert "needs 16 of requests.google.com/tpu" in gaps(admin)["quota"]["message"]
    nodes = gaps(too_large.ends(3))["nodes"]
    assert nodes["message"] == "job needs 3 pools of 4 nodes, and the cluster has 1 (v5e-16)"
    assert "--machine-type ct5lp-hightpu-4t --tpu-topology 4x4 --num-nodes 4" in nodes["fix"]
    assert gaps(refused.ends(3))["pod"]["fix"].endswith("create serviceaccount absent")

    lacking = [finding for finding in nobody.json if finding["check"] == "rights"]
    do_as_told(cluster, *lacking, gaps(admin)["quota"])
    nobody, admin = spmdjob.start(*flags), spmdjob.start(*flags, AS_ADMIN)
    assert [result for check, result in results(nobody.ends(0)) if check == "rights"] == ["ok"]
    assert {(check, "ok") for check in ("job", "pod", "nodes", "quota")} < {*results(admin.ends(0))}


def test_a_network_that_keeps_the_operator_out_is_a_gap(spmdjob, namespace, cluster):
    with cut_off(cluster, *NODES):
        closed = spmdjob.start("doctor", "--json", "--context=closed")
        mistyped = spmdjob.start("doctor", "--json", "--no-probe", "--namespace=typo", AS_ADMIN)
        (gap,) = gaps(spmdjob("doctor", "--json", code=3)).values()
    assert "the operator cannot reach" in gap["message"]
    assert "networkPolicy.namespaces" in gap["fix"]
    assert gaps(mistyped.ends(3))["job"]["fix"].endswith("kubectl create namespace typo")
    assert results(closed.ends(3)) == [("cluster", "gap")]
    assert cluster.get(namespace.jobs)["items"] == []
