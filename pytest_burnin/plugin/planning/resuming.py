"""Which tests of an earlier run are taken again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from pytest_burnin.loads import load_of
from pytest_burnin.results.run import Run


def unfinished(run: Run, of_the_fleet: Collection[str]) -> set[str]:
    """The ids of every module that did not finish, but never of a server's test that has failed.

    A rack's or cluster's is taken again, since it speaks for the other servers too.

    The closing counters must span the new loads, and the comparisons of servers, whose ids are
    `of_the_fleet`, have new peers.
    """
    modules: dict[str, set[str]] = defaultdict(set)
    failed = set()
    for test in run.unreported:
        modules[test.target].add(test.module)
    for target in run.targets:
        for brief in run.briefs(target):
            if brief.outcome == "fail" and not run.plan.members:
                failed.add(brief.test.id)
            if brief.unfinished and brief.test.id in run.tests:
                modules[target].add(brief.test.module)
    loaded_again = {t for t, its in modules.items() if any(load_of(m).role != "fleet" for m in its)}
    return {
        test.id
        for test in run.tests.values()
        if test.id not in failed
        and (
            test.module in modules[test.target]
            or (load_of(test.module).role == "closing" and test.target in loaded_again)
            or (test.id in of_the_fleet and any(modules.values()))
        )
    }
