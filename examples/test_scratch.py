import pytest


@pytest.mark.gate("scratch.free", min=100, unit="GB")
def test_scratch_space(server, gate):
    df = server.run("df", "--output=avail", "--block-size=1GB", "/tmp")
    gate.check(int(df.stdout.split()[-1]))
