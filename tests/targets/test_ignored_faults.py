"""A fault counts whatever the check does with it, and one that every GPU shares blames none."""

import pytest
from test_groups import only_site_checks

WORKLOADS = """
    def stress():
        import no_such_module

    def crash(on):
        if os.environ["BURNIN_DEVICE"] in on:
            os.kill(os.getpid(), signal.SIGSEGV)
"""


def test_a_workload_that_never_ran_is_no_pass(machine):
    machine.profile()
    machine.checks(
        WORKLOADS
        + """
    @pytest.fixture
    def warmed_up(gpus): gpus.run(stress)

    def test_ignored(gpus): gpus.run(stress)
    def test_in_a_fixture(warmed_up): pass
    @pytest.mark.gate("site.faults", max=0, unit="faults")
    def test_filtered(gpus, gate): gate.check(sum(gpus.run(stress).without_faults().values()))
    def test_crashed(gpus): gpus.run(crash, on=["CPU-0"])
    def test_caught(gpu):
        with pytest.raises(CannotJudge): gpu.run(stress)
    def test_next(gpus): pass
    """
    )
    run = machine.run("test_site.py")
    assert list(run.outcomes.values()) == ["error", "error", "error", "fail", "pass", "pass"]
    assert "no_such_module" in run.text


def test_nor_is_it_in_a_rack_unless_the_check_weighs_it(servers):
    servers.inventory(servers=[{"hosts": "n[1-2]", "rack": "r1"}])
    only_site_checks(
        servers,
        WORKLOADS
        + """
    def test_one_server(rack): rack["n1"].gpus.run(stress)
    def test_each(rack): rack.each(lambda server: server.gpus.run(stress), on=["n1"])
    def test_tried(rack): rack.try_each(lambda server: server.gpus.run(stress), on=["n2"])
    def test_command(rack): rack.run("false", on=["n1"])
    def test_unchecked_command(rack): rack.run("false", check=False)
    """,
    )
    run = servers.run("test_site.py")
    assert run.of("r1")[0] == ["error", "error", "pass", "error", "pass"]
    assert run.servers["n1"] == "error" != run.servers["n2"]


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["in turn", "side by side"])
def test_a_gpu_test_that_crashes_on_every_gpu_blames_none(machine, options):
    machine.profile(count=2)
    machine.checks(
        WORKLOADS
        + """
    def test_all(gpu): gpu.run(crash, on=["CPU-0", "CPU-1"])
    def test_first(gpu): gpu.run(crash, on=["CPU-0"])
    """
    )
    run = machine.run("test_site.py", *options)
    assert run.outcomes == {
        "test_all[gpu0]": "error",
        "test_all[gpu1]": "error",
        "test_first[gpu0]": "fail",
        "test_first[gpu1]": "pass",
    }
    assert run.blamed() == {f"{next(iter(run.verdicts))} CPU 0"}


def test_a_crash_stands_if_no_other_gpu_was_tried(machine):
    machine.profile(count=2)
    machine.checks(WORKLOADS + '\n    def test_all(gpu): gpu.run(crash, on=["CPU-0", "CPU-1"])')
    assert machine.run("test_site.py", "--burnin-gpus=0").outcomes["test_all[gpu0]"] == "fail"
