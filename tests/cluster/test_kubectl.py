"""What kubectl shows of the chart's CRD. tests/apiserver has the rules themselves."""

import json

from tests.jobs import manifest, mesh


def test_kubectl_apply_prints_the_reason(cluster):
    job = json.dumps(manifest(accelerator="v5e-16", mesh=mesh(data=4, model=8)))
    result = cluster.attempt("kubectl", "apply", "--filename=-", input=job)
    assert result.returncode == 1
    assert "mesh needs 32 devices, but the job has 16" in result.stderr


def test_policies_can_be_edited(namespace):
    job = namespace.submit(suspend=True)
    job.patch(restart={"maxRestarts": 9}, progress={"timeoutSeconds": 60})
    assert job.reaches("Suspended", observedGeneration=2)


def test_kubectl_explains_the_fields(cluster):
    assert "The mesh's axes" in cluster.run("kubectl", "explain", "spmdjob.spec.mesh")
