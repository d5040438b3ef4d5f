"""Arrays that one island sends to another outside a round, as a pipeline's stages do."""


def test_parcels_cross_both_ways_at_once_through_a_link_that_is_reset(make_job):
    job, resets = make_job(2, hosts=2, script="relay").start(0, 1), []
    job.wait(lambda host: host.events("entered"))
    job.board.trap(0, 5 * 2**20, lambda: resets.append(job.board.reset()))
    job.allow(1)
    assert job.errors() == [None] * 4
    assert [host.events("parcel")[0]["is_right"] for host in job.hosts()] == [True] * 4
    assert resets


def test_a_wait_for_a_parcel_names_its_sender_and_starts_all_over_if_that_is_lost(make_job):
    job = make_job(2, hosts=2, script="relay").start(0).start(1, sends=False)
    job.allow(1)
    job.wait(lambda host: host.events("entered") and host.standing.awaited == (1,), job.hosts(0))
    job.lose(1)
    job.wait(lambda host: host.standing.starts_over)


def test_a_sender_that_has_finished_is_an_error_since_starting_over_would_not_help(make_job):
    job = make_job(2, script="relay").start(0).start(1, sends=False)
    job.allow(1)
    assert job.errors(1) == [None]
    job.remove(1, finished=True)
    assert job.errors(0)[0].startswith("FinishedError: island 1 finished while island 0")
