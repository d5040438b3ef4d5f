"""One node: its own namespaces, in which containerd, the kubelet and kube-proxy run unmodified."""

import json
import os
import socket
import sys
from pathlib import Path

from tests.testcluster import cgroups, image_store, pki
from tests.testcluster.commands import flags, module, retry, run, start_daemon
from tests.testcluster.images import PAUSE
from tests.testcluster.layout import (
    CONTROL_PLANE,
    NODE_RANGE,
    NODES,
    POD_RANGE,
    SERVICE_RANGE,
    kubeconfig,
)

# The kubelet would set these for the whole machine. It is shown files that hold what it wants.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def boot(node):
    """Enter the node's namespaces. The cgroup namespace is made last, so that this process, which
    stays outside the node's PID namespace, stays outside its cgroup too."""
    if not node.folder.exists():
        for name in ("lib", "log", "cni", "sysctl"):
            (node.folder / name).mkdir(parents=True)
        image_store.share(node.folder / "lib" / "containerd")
    isolate = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "--ipc"]
    inside = module(".node", "confine", node.name)
    os.execvp("nsenter", ["nsenter", f"--net=/run/netns/{node.name}", *isolate, *inside])


def confine(node):
    cgroups.join(node.name)
    os.execvp(
        "unshare", ["unshare", "--cgroup", "tini", "--", *module(".node", "serve", node.name)]
    )


def serve(node):
    socket.sethostname(node.name)
    _mount_own_files(node)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    _start_containerd(node)
    _start_kubelet(node)
    proxy = flags(
        kubeconfig=kubeconfig("kube-proxy"),
        hostname_override=node.name,
        cluster_cidr=POD_RANGE,
        oom_score_adj=0,
        # Zero leaves the machine's connection tracking as it is.
        conntrack_max_per_core=0,
        conntrack_tcp_timeout_established=0,
        conntrack_tcp_timeout_close_wait=0,
    )
    start_daemon(f"{node.name}-proxy", "kube-proxy", *proxy)
    os.execvp("sleep", ["sleep", "infinity"])


def _mount_own_files(node):
    run("umount", "--recursive", "--lazy", "/sys")
    run("mount", "-t", "sysfs", "-o", "ro", "sysfs", "/sys")
    cgroups.mount_own_tree()
    # Only /proc/sys/net belongs to the node; the rest is the machine's, and becomes read-only.
    run("mount", "--bind", "/proc/sys", "/proc/sys")
    run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")
    run("mount", "-o", "remount,bind,ro", "/proc/sys")
    for setting, value in _KERNEL_SETTINGS.items():
        stand_in = node.folder / "sysctl" / Path(setting).name
        stand_in.write_text(f"{value}\n")
        run("mount", "--bind", stand_in, f"/proc/sys/{setting}")
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    run("mount", "--bind", node.folder / "lib", "/var/lib")
    run("mount", "--bind", node.folder / "log", "/var/log")
    run("mount", "--make-rshared", "/")


def _start_containerd(node):
    routes = [{"dst": block} for block in (POD_RANGE, SERVICE_RANGE, NODE_RANGE)]
    bridge = {
        "type": "bridge",
        "isGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": node.pod_range, "routes": routes},
    }
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
    (node.folder / "cni" / "pods.conflist").write_text(json.dumps(network))
    config = node.folder / "containerd.toml"
    config.write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{node.folder / "cni"}" }}
    """)
    start_daemon(f"{node.name}-containerd", "containerd", "--config", config)
    retry("ctr", "version")


def _start_kubelet(node):
    taint = {"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"x509": {"clientCAFile": str(pki.CA)}},
        "tlsCertFile": str(pki.certificate(node.name)),
        "tlsPrivateKeyFile": str(pki.key(node.name)),
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "enforceNodeAllocatable": [],
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "evictionHard": {"memory.available": "100Mi"},
        # An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "volumePluginDir": "/var/lib/kubelet/flex",
        "clusterDomain": "cluster.local",
        "clusterDNS": [CONTROL_PLANE],
        "resolvConf": "",
        "nodeLeaseDurationSeconds": 16,
        "nodeStatusUpdateFrequency": "4s",
        "registerWithTaints": [taint] if node.tpu else [],
    }
    config = node.folder / "kubelet.json"
    config.write_text(json.dumps(settings))
    kubelet = flags(
        config=config,
        kubeconfig=kubeconfig(node.name),
        node_ip=node.address,
        hostname_override=node.name,
        node_labels=",".join(f"{key}={value}" for key, value in node.labels.items()),
    )
    start_daemon(f"{node.name}-kubelet", "kubelet", *kubelet)


if __name__ == "__main__":
    {"boot": boot, "confine": confine, "serve": serve}[sys.argv[1]](NODES[sys.argv[2]])
