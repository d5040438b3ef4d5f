"""A namespace on the test cluster, which is started and stopped if it is not already up."""

import contextlib
import time
from collections.abc import Iterator

from tests.cluster.client import Cluster, Namespace
from tests.testcluster import lifecycle


@contextlib.contextmanager
def own_namespace() -> Iterator[Namespace]:
    was_up = lifecycle.is_up()
    if not was_up:
        lifecycle.up()
    namespace = Namespace(Cluster(), f"bench-{int(time.time())}")
    try:
        yield namespace
    finally:
        namespace.remove() if was_up else lifecycle.down()
