"""A run follows its work into greenlets, with nothing monkey-patched."""

import gevent
from greenlet import greenlet

from otel_budget import budget, current
from tests.serving import calls_until_stopped


def test_bare_greenlets_count_toward_the_run(app):
    with budget(max_turns=2):
        assert greenlet(lambda: greenlet(calls_until_stopped).switch(app)).switch() == 2


def test_each_greenlet_keeps_the_run_that_spawned_it(app):
    def spawn(turns):
        with budget(max_turns=turns):
            return gevent.spawn(calls_until_stopped, app)

    jobs = [spawn(1), spawn(3), gevent.spawn(current)]
    with budget(max_turns=0):
        assert [job.get() for job in jobs] == [1, 3, None]
