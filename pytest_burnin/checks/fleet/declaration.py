"""The comparisons, which come after every load."""

from pytest_burnin.loads import CLOSING_ORDER, Load

LOADS = [Load(f"suites/{lv}/test_fleet.py", CLOSING_ORDER + 1, "fleet") for lv in ("l10", "l11")]
