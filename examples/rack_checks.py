import pytest


@pytest.mark.gate("scratch.files", min=1, unit="million")
def test_room_for_files(rack, gate):
    def free_files(server):
        return int(server.run("df", "--output=iavail", "/tmp").stdout.split()[-1]) / 1e6

    gate.check(rack.each(free_files))
