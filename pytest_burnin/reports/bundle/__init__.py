"""One ticket's archive, which a vendor can believe without running anything."""

from pytest_burnin.reports.bundle.archive import bundle_name, write_bundle

__all__ = ["bundle_name", "write_bundle"]
