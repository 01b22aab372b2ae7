"""The manual's examples run."""

import re
import shutil
from pathlib import Path

from pytest_burnin.spec.draft import Draft
from pytest_burnin.spec.inventory_reader import read_inventory

CHECKOUT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)


def test_the_example_checks_run(machine):
    sources = [file.read_text() for file in (CHECKOUT / "examples").glob("*.py")]
    pages = ("README.md", "docs/writing-a-check.md", "docs/fleet.md")
    for block in (block for page in pages for block in blocks(page, "python")):
        assert any(block in source for source in sources), block
    shutil.copytree(CHECKOUT / "examples", machine.path / "examples")
    machine.profile(checks={"l10": ["examples"]}, gates={"scratch.free": {"min": 0}})
    assert machine.run("examples").outcomes == {
        "test_scratch_space[free]": "pass",
        "test_sorting[misplaced]": "pass",
        "test_scratch_among_servers[free]": "not_applicable",
    }


def test_the_example_check_of_a_rack_runs(servers):
    shutil.copy(CHECKOUT / "examples/rack_checks.py", servers.machine.path)
    servers.machine.profile(checks={"l11": "rack_checks.py"}, gates={"scratch.files": {"min": 0}})
    run = servers.run("rack_checks.py")
    assert run.by_gate("r1") == {"scratch.files": "pass"}
    assert [row["part"] for row in run.measurements("scratch.files")] == servers.names


def test_the_example_inventories_are_accepted(machine):
    whole, *launchers = blocks("docs/inventory.md", "yaml")
    for text in (whole, *(f'{launcher}servers: ["gpu[1-5]"]' for launcher in launchers)):
        assert len(read_inventory(machine.write("cluster.yaml", text)).servers) == 5


def test_the_examples_of_racks_and_links_are_accepted(machine):
    profile, rails = blocks("docs/links.md", "yaml")
    assert Draft(machine.write("p.yaml", f"extends: cpu\n{profile}").name, machine.path).freeze()
    machine.write("cables.csv", blocks("docs/links.md", "csv")[0])
    (rack,), (cluster,) = blocks("docs/racks.md", "yaml"), blocks("docs/cluster.md", "yaml")
    assert len(read_inventory(machine.write("c.yaml", rack + rails)).network.rails) == 8
    assert read_inventory(machine.write("c.yaml", cluster)).network.interface == "bond0"


def test_the_fleets_examples_are_accepted(machine):
    inventory, profile = blocks("docs/fleet.md", "yaml")
    assert read_inventory(machine.write("cluster.yaml", inventory)).max_loaded.per_feed == 16
    rule = Draft(machine.write("site.yaml", profile).name, machine.path).freeze().stop["l10"]
    assert (str(rule.failed_gpus), str(rule.errors)) == ("5%", "50")


def test_the_campaigns_examples_are_accepted(machine):
    quorums, holds = (
        Draft(machine.write("site.yaml", text).name, machine.path).freeze().campaign
        for text in (*blocks("docs/campaign.md", "yaml"), *blocks("docs/holds.md", "yaml"))
    )
    assert (quorums.ready.least_of(512), holds.hold_at) == (504, {"pallet": 3})


def test_the_example_profile_is_accepted(machine):
    machine.write("site.yaml", blocks("docs/profiles.md", "yaml")[0])
    shutil.copy(CHECKOUT / "examples/test_scratch.py", machine.path)
    run = machine.run("suites/l10", "--collect-only", "-q")
    assert run.code == 0
    assert "test_scratch.py::test_scratch_space" in run.text
