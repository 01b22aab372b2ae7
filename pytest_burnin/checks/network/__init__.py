"""East-west links: state, cabling, bandwidth and error counters."""

from typing import TYPE_CHECKING

from pytest_burnin import _import_on_first_use

if TYPE_CHECKING:
    from .link_checks import LinkSurvey, survey_links
    from .link_counters import LinkCounters, read_link_counters
    from .link_gates import check_links, listing_links

__all__ = [
    "LinkCounters",
    "LinkSurvey",
    "check_links",
    "listing_links",
    "read_link_counters",
    "survey_links",
]
__getattr__ = _import_on_first_use(__name__)
