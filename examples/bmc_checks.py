import pytest

from pytest_burnin.checks.power import HOLD_AND_STEP, hold_arguments, poll_bmcs


@pytest.mark.gate("site.new_log_entries", max=0, unit="entries")
def test_bmc_logs_stay_quiet(rack, gate):
    def count():
        return rack.each_bmc(lambda bmc: len(bmc.events())).without_faults()

    before = {server.name: n for server, n in count().items()} | rack.recall("entries", {})
    rack.remember("entries", before)
    rack.load(HOLD_AND_STEP, **hold_arguments(rack, seconds=60))
    gate.check({server: n - before[server.name] for server, n in count().items()})


@pytest.mark.gate("site.server_power", max=10_200, unit="W")
def test_server_power(rack, gate):
    with poll_bmcs(rack, lambda bmc: bmc.readings().watts) as watts:
        rack.load(HOLD_AND_STEP, **hold_arguments(rack, seconds=60))
    gate.check(watts.map(max))
