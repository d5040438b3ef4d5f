"""A pod is lost with its memory, and the job resumes from the copy on another node."""

import json

from tests.jobs import script
from tests.testcluster import images

TRAIN = """
    import json, jax, numpy as np
    from spmd.jax import Checkpointer, Loader, make_mesh
    mesh = make_mesh({"data": -1})
    sums = jax.numpy.zeros(8, int, device=jax.NamedSharding(mesh, jax.P("data")))
    with Checkpointer("checkpoints", snapshot_every=1) as checkpoints:
        sums, start = checkpoints.restore(sums)
        for step, rows, _ in Loader(np.arange(80), mesh, 8, start_step=start):
            sums += rows
            checkpoints.save(step, sums)
            if (attempt, step) == (0, 6):
                touch(f"up.{host}")
                forever()
    resume = json.load(open(os.environ["SPMD_NOTES_DIR"] + "/resumed"))
    own = [int(shard.data[0]) for shard in sums.addressable_shards]
    with open(f"facts.{host}", "w") as file:
        json.dump(resume | {"sums": own, "node": os.environ["SPMD_NODE"]}, file)
"""


def test_a_lost_pods_shards_come_from_its_peer(cluster, namespace, two_host_pools):
    job = namespace.submit(
        **two_host_pools,
        image=images.JAX,
        command=script(TRAIN),
        template=namespace.template(
            {"resources": {"limits": {"memory": "1Gi"}}}, terminationGracePeriodSeconds=1
        ),
    )
    job.until(lambda: len(list(namespace.folder.glob("up.*"))) == 2)
    cluster.signal_container(job.pods()["0-1"], "main", "SIGKILL")
    assert job.reaches("Succeeded")["attempt"] == 1
    facts = [json.loads((namespace.folder / f"facts.{host}").read_text()) for host in range(2)]
    assert {(each["origin"], each["step"]) for each in facts} in (
        {("PeerSnapshot", 7)},
        {("PeerSnapshot", 6)},
    )
    assert sorted(facts[0]["sums"] + facts[1]["sums"]) == [360 + 10 * row for row in range(8)]
    assert [each["node"] for each in facts] == [p["spec"]["nodeName"] for p in job.pods().values()]
