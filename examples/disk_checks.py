import json

import pytest


@pytest.mark.burnin_needs(tools="fio", time="30s")
@pytest.mark.gate("scratch.read", min=1000, unit="MB/s")
def test_scratch_speed(server, gate):
    job = "--name=burnin --directory=/tmp --size=256M --bs=1M --direct=1 --unlink=1"
    fio = server.run("fio", *job.split(), "--output-format=json")
    gate.check(json.loads(fio.stdout)["jobs"][0]["read"]["bw_bytes"] / 1e6)
