"""The acceptance report's links, once an amendment has lifted a link's failure."""

from types import SimpleNamespace

import pytest

from pytest_burnin.ledger.report import Report
from pytest_burnin.reports.handover.links import COLUMNS, links_in
from pytest_burnin.results.records import Attachment, Gap, PlannedTest, Result


@pytest.mark.parametrize(
    ("outcome", "gaps", "status"),
    [
        ("pass", [], "proven"),
        ("waived", [], "not proven"),
        ("pass", [Gap("left_out", "links.throughput", "not selected")], "not proven"),
    ],
)
def test_a_lifted_failure_is_no_longer_shown_as_one(tmp_path, outcome, gaps, status):
    row = "failed,server port,n1 port mlx5_0,leaf1,390,390,200 errors an hour"
    (tmp_path / "links.csv").write_text(f"{','.join(COLUMNS)}\n{row}\n")
    result = Result(PlannedTest("test", "cluster", "links.error_rate", "", ""), outcome, 0, 0)
    result.attachments = [Attachment("links.csv", "links.csv", "text/csv")]
    report = Report("cluster", ["n1"], [], gaps, [result], [])
    source = SimpleNamespace(report=report, run=SimpleNamespace(id=1))
    coverage, [link] = links_in(source, tmp_path, ())
    assert (link["status"], coverage["counts"]["server port"]["failed"]) == (status, 0)
    assert link["why"].endswith("200 errors an hour")
