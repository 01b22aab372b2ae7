"""Where pages go. It comes from the environment alone, since the URLs hold secrets."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pytest_burnin.launch.launcher import PAGING_SECRETS
from pytest_burnin.spec.errors import SpecError

URLS, CONFIG = PAGING_SECRETS
DASHBOARD = "BURNIN_DASHBOARD_URL"


@dataclass(frozen=True)
class Settings:
    urls: str = field(default="", repr=False)
    config: str = field(default="", repr=False)
    dashboard: str = ""

    @property
    def has_destinations(self) -> bool:
        return bool(self.urls or self.config)


def take_settings() -> Settings:
    """The secrets leave the environment, so that no child inherits them."""
    urls, config = (os.environ.pop(name, "").strip() for name in PAGING_SECRETS)
    dashboard = os.environ.get(DASHBOARD, "").strip()
    if dashboard and not _is_a_plain_address(dashboard):
        raise SpecError(DASHBOARD, "write it like http://head:8080/, with no name or password")
    return Settings(urls, config, dashboard)


def _is_a_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.netloc) and "@" not in parts.netloc
