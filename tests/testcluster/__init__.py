"""A real Kubernetes cluster on one Linux machine, with no Docker and no registry.

    PID, mount and network namespaces, with no default route and no link to the machine's network
      etcd, API server, controller manager, scheduler and CoreDNS, on a bridge
      each node, in namespaces and a cgroup of its own: containerd, kubelet and kube-proxy

Killing the outermost PID 1 removes every process, mount and interface. Nothing host-wide changes.
"""
