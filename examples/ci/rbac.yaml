# An account that can submit jobs and follow them, in one namespace:
#   kubectl apply -n NAMESPACE -f rbac.yaml
# It cannot run `spmdjob exec` or `spmdjob stacks`. For those, add `get` and `create` on pods/exec.
apiVersion: v1
kind: ServiceAccount
metadata: {name: spmdjob-submitter}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: spmdjob-submitter}
rules:
  # `patch` suspends a job whose pipeline is cancelled, and starts one once its code has arrived.
  - apiGroups: [spmdjob.dev]
    resources: [spmdjobs]
    verbs: [create, get, list, watch, patch, delete]
  # These two show the hosts' output. Without them, `run` gives only the failures and the verdict.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # Only for --code.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: spmdjob-submitter}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: spmdjob-submitter}
subjects:
  - {kind: ServiceAccount, name: spmdjob-submitter}
