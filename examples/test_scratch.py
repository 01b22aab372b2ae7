import pytest


@pytest.mark.gate("scratch.free", min=100, unit="GB")
def test_scratch_space(server, gate):
    df = server.run("df", "--output=avail", "--block-size=1GB", "/tmp")
    gate.check(int(df.stdout.split()[-1]))


@pytest.mark.gate("fleet.scratch.free", max=20, unit="% below the fleet")
def test_scratch_among_servers(fleet, gate):
    gate.check(fleet.percent_below("scratch.free"))
