"""409: the operator acts on nothing that has changed since it looked."""

import pytest

from spmdjob.control.backend import Outdated
from tests.apiserver.operating import operating, until


async def test_nothing_is_done_on_a_status_that_could_not_be_stored(line, namespace):
    async with operating(line, namespace) as operator:
        namespace.submit(hosts=2)
        loop = operator.by_hand()
        await loop.backend.read(afresh=True)
        namespace.patch(suspend=True)
        with pytest.raises(Outdated):
            await loop.one_pass(afresh=False)
        assert (operator.answers[-1], namespace.status, namespace.pods()) == (("PUT", 409), {}, {})


async def test_the_loop_decides_afresh_after_a_conflict(line, namespace):
    async with operating(line, namespace) as operator:
        namespace.submit(hosts=2)
        loop = operator.by_hand()
        observe = loop.backend.observe

        def observe_as_the_user_edits(job):
            namespace.patch(suspend=True)
            return observe(job)

        loop.backend.observe = observe_as_the_user_edits
        await loop.run()
        assert ("PUT", 409) in operator.answers
        assert (namespace.status["phase"], namespace.pods()) == ("Suspended", {})


async def test_an_action_that_needs_no_write_still_checks_the_job(admin, line, namespace):
    async with operating(line, namespace) as operator:
        namespace.submit(hosts=2)
        await operator.by_hand().one_pass(afresh=True)
        await until(lambda: len(operator.sees()) == 2)
        admin.send("DELETE", f"{namespace.pods_path}/job-0-1")
        await until(lambda: operator.sees() == {namespace.pods()["job-0-0"]})
        loop = operator.by_hand()
        await loop.backend.read(afresh=True)
        namespace.patch(suspend=True)
        operator.answers.clear()
        with pytest.raises(Outdated):
            await loop.one_pass(afresh=False)
        assert (operator.answers, list(namespace.pods())) == ([("GET", 200)], ["job-0-0"])


async def test_a_pod_that_our_copy_lacks_is_not_taken_for_someone_elses(line, namespace):
    async with operating(line, namespace) as operator:
        operator.stop_watching()
        namespace.submit(hosts=2)
        await operator.by_hand().one_pass(afresh=True)
        made, successor = namespace.pods(), operator.by_hand()
        operator.answers.clear()
        await successor.one_pass(afresh=True)
        # The Service, the Secret and the two pods.
        assert operator.answers.count(("POST", 409)) == 4
        await successor.one_pass(afresh=False)
        assert operator.answers.count(("POST", 409)) == 4
        assert (namespace.status["reason"], namespace.pods()) == ("CreatingPods", made)


async def test_a_pod_that_has_taken_the_name_of_ours_is_not_deleted(admin, line, namespace):
    async with operating(line, namespace) as operator:
        namespace.submit(hosts=1)
        loop = operator.by_hand()
        await loop.one_pass(afresh=True)
        await until(operator.sees)
        operator.stop_watching()
        admin.send("DELETE", f"{namespace.pods_path}/job-0-0")
        spec = {"containers": [{"name": "theirs", "image": "theirs"}]}
        admin.send("POST", namespace.pods_path, {"metadata": {"name": "job-0-0"}, "spec": spec})
        theirs = namespace.pods()
        namespace.patch(suspend=True)
        await loop.one_pass(afresh=True)
        assert (("DELETE", 409) in operator.answers, namespace.pods()) == (True, theirs)


async def test_a_finished_job_is_not_deleted_if_its_time_to_live_has_been_taken_away(
    admin, line, namespace
):
    async with operating(line, namespace) as operator:
        namespace.submit(progress={"stepPattern": "(?a)(?u)"})
        loop = operator.by_hand()
        await loop.one_pass(afresh=True)
        assert namespace.status["reason"] == "InvalidSpec"
        namespace.patch(ttlSecondsAfterFinished=0)
        send = loop.backend.send
        loop.backend.send = lambda *order: namespace.patch(ttlSecondsAfterFinished=None)
        with pytest.raises(Outdated):
            await loop.one_pass(afresh=True)
        assert admin.get(namespace.job_path)

        loop.backend.send = send
        namespace.patch(ttlSecondsAfterFinished=0)
        await loop.run()
        assert admin.get(namespace.job_path) is None
