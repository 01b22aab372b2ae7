"""One call's way through a Redfish service: by its links, under one deadline."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from pytest_burnin.formats.redfish import Resource, id_of, link, number, objects, text
from pytest_burnin.probes.bmc.access import ResourceProblem, bad_answer
from pytest_burnin.probes.bmc.https import Https

_MOST_PAGES = 2000
_MOST_MEMBERS = 100_000


class Walk:
    def __init__(self, https: Https, seconds: float) -> None:
        self._https = https
        self.deadline = time.monotonic() + seconds
        self._seen: dict[str, Resource | None] = {"": None}

    def get(self, url: str) -> Resource:
        """Empty if there is no such resource."""
        if url not in self._seen:
            self._seen[url] = self._https.get(url, self.deadline)
        return self._seen[url] or {}

    def need(self, url: str) -> Resource:
        if not (resource := self.get(url)):
            raise bad_answer(f"It lists {url or 'a member'} but does not serve it")
        return resource

    def glance(self, url: str) -> Resource:
        """Like `get`, but also empty if the resource is broken or forbidden."""
        with contextlib.suppress(ResourceProblem):
            return self.get(url)
        return {}

    def listed(self, url: str) -> list[Resource]:
        """A collection's members as its pages give them: all of them, or it raises."""
        page = self.need(url)
        promised = number(page, "Members@odata.count")
        if not isinstance(page.get("Members"), list) and promised != 0:
            raise bad_answer(f"Its answer for {url} is not a collection")
        found, visited = objects(page, "Members"), {url}
        while following := text(page, "Members@odata.nextLink") or text(page, "@odata.nextLink"):
            if following in visited or len(visited) >= _MOST_PAGES or len(found) > _MOST_MEMBERS:
                raise bad_answer(f"The pages of {url} do not end")
            visited.add(following)
            page = self.need(following)
            if not (more := objects(page, "Members")):
                break
            found += more
        if promised and len(found) < promised:
            raise bad_answer(f"It lists fewer members of {url} than it counts")
        return found

    def members(
        self, url: str, wanted: Callable[[Resource], bool] = lambda _: True
    ) -> list[Resource]:
        """Empty if there is no collection. `wanted` sees the link, which saves a request."""
        return list(map(self.whole, filter(wanted, self.listed(url)))) if self.get(url) else []

    def sensors(self, chassis: Resource) -> dict[str, str]:
        """The id of each of the chassis's sensors, by its link."""
        url = link(chassis, "Sensors")
        return {link(each): id_of(each) for each in self.listed(url)} if self.get(url) else {}

    def whole(self, member: Resource) -> Resource:
        return {**member, **self.need(link(member))} if is_bare(member) else member


def is_bare(member: Resource) -> bool:
    return all(key.startswith("@") or key in ("Id", "Name") for key in member)
