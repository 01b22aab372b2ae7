"""The Jenkinsfile under Groovy, with a stand-in for Jenkins's steps."""

import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
from campaigns import Driven, only
from machine import LAB

JENKINSFILE = Path(__file__).parents[2] / "Jenkinsfile"
RACK = {"gpu[1-3]": {"rack": "r1"}}


@pytest.fixture
def burnin(machine):
    return Driven(machine)


@pytest.fixture
def build(burnin, machine, need):
    groovy, workspace = need("groovy"), machine.path / "workspace"
    workspace.mkdir()
    machine.env["JAVA_HOME"] = str(Path(need("java")).resolve().parent.parent)
    machine.env["JAVA_OPTS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"  # it starts sooner
    machine.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), machine.env["PATH"]])
    inventory = machine.path / "a $(name) with spaces.yaml"
    inventory.symlink_to("c.yaml")

    def build():
        result = machine.path / "stages.json"
        command = [groovy, LAB / "jenkins.groovy", JENKINSFILE, result]
        command += [f"INVENTORY={inventory}", f"LEDGER={burnin.path}"]
        assert machine.finish(machine.spawn(command, cwd=workspace)).code == 0
        return json.loads(result.read_text())

    return build


def results(stages):
    return [stage["result"] for stage in stages.values()]


def test_a_failed_server_is_unstable_and_the_rest_go_on(burnin, build):
    profile = {"campaign": {"cluster_quorum": 2}, "gates": only("compute.repeat.bf16")}
    burnin.simulate(RACK, [{"fault": "bit_flip", "hosts": "gpu2"}], profile)
    stages = build()
    assert list(stages) == ["L10", "L11", "L12", "Hand-over"]
    assert results(stages) == ["UNSTABLE"] * 4
    assert (burnin.campaign.length, burnin.stages["ready"]) == ("full", "gpu[1,3]")
    for level in ("L10", "L11", "L12"):
        assert stages[level]["junit"] and stages[level]["allure"]
    assert "<failure" in Path(stages["L10"]["junit"][0]).read_text()
    assert any(name.endswith(".sh") for name in stages["L10"]["archived"])
    [bundle] = [name for name in stages["Hand-over"]["archived"] if "/reports/tickets/" in name]
    assert any(name.endswith("repro.sh") for name in zipfile.ZipFile(bundle).namelist())
    assert any(name.endswith("dashboard/index.html") for name in stages["Hand-over"]["archived"])

    burnin("repair", "done", "gpu2", "--action=replace")
    stages = build()
    assert results(stages) == ["SUCCESS"] * 4
    assert any(name.endswith("acceptance.html") for name in stages["Hand-over"]["archived"])


def test_a_tripped_stop_rule_fails_the_build(burnin, build):
    faults = [{"fault": "missing", "hosts": "gpu[1-2]"}]
    burnin.simulate(RACK, faults, {"stop": {"l10": {"failed_servers": 1}}, "gates": only()})
    stages = build()
    assert (stages["L10"]["result"], stages["Hand-over"]["result"]) == ("FAILURE", "UNSTABLE")
    assert stages["L10"]["junit"]
