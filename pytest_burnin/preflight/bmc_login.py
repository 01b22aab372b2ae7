"""For `burnin doctor`: one login to each BMC, power feed and switch, and a look for leaks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from operator import methodcaller

from pytest_burnin.diagnosis.server_problems import Problem
from pytest_burnin.probes.bmc.client import LeakDetector
from pytest_burnin.results.faults import LEAK, CannotJudge
from pytest_burnin.spec.host_lists import fold
from pytest_burnin.spec.inventory import Inventory
from pytest_burnin.targets.group.backend import backend_of
from pytest_burnin.targets.group.out_of_band import Facility, at_once

_LOG_IN = methodcaller("log_in")
_READ_LEAKS = methodcaller("leak_detectors")


def login_problems(inventory: Inventory) -> dict[Problem, list[str]]:
    """The hosts that have each. A feed's or a switch's is that of its rack's servers."""
    if not backend_of(inventory).has_logins:
        return {}
    in_rack: dict[str | None, list[str]] = defaultdict(list)
    for host, attributes in inventory.attributes.items():
        for rack in {None, attributes.get("rack")}:
            in_rack[rack].append(host)
    calls: dict[tuple[str, str], Callable[[], object]] = {}
    served = {}
    with closing(Facility(inventory)) as facility:
        for host in inventory.attributes if inventory.bmc else ():
            calls["BMC", host] = partial(facility.ask_bmc, host, _LOG_IN)
            served["BMC", host] = [host]
        for address, feed in facility.feeds.items():
            calls["feed", address] = partial(facility.ask_feed, address, _LOG_IN)
            served["feed", address] = in_rack[feed.rack]
        for name, switch in facility.switches.items():
            calls["switch", name] = partial(facility.switch_version, name)
            served["switch", name] = in_rack[switch.rack]
        answers = at_once({device: call for device, call in calls.items() if served[device]})
        reached = [device for device, said in answers.items() if not isinstance(said, CannotJudge)]
        problems = dict(_leaks(facility, inventory, reached, in_rack))

    alike = defaultdict(list)
    for (kind, name), answer in answers.items():
        if isinstance(answer, CannotJudge):
            alike[kind, answer.findings[0].signature, str(answer)].append(name)
    for (kind, signature, message), names in alike.items():
        listed = "" if kind == "BMC" else fold(names) if kind == "switch" else ", ".join(names)
        hosts = dict.fromkeys(host for name in names for host in served[kind, name])
        problems[Problem(signature, f"{f'{kind} {listed}'.strip()}: {message}")] = list(hosts)
    return problems


def _leaks(
    facility: Facility,
    inventory: Inventory,
    reached: list[tuple[str, str]],
    in_rack: Mapping[str | None, list[str]],
) -> Iterator[tuple[Problem, list[str]]]:
    """L10 reads no BMC, so nothing else keeps its hours of load from a rack that is wet."""
    calls: dict[str, Callable[[], list[LeakDetector]]] = {}
    beside = {}
    for kind, name in reached:
        if kind == "BMC":
            rack = inventory.attributes[name].get("rack")
            calls[name] = partial(facility.ask_bmc, name, _READ_LEAKS)
            beside[name] = in_rack[rack] if rack else [name]
        elif kind == "switch" and facility.switches[name].address:
            calls[f"switch {name}"] = partial(facility.ask_switch, name, _READ_LEAKS)
            beside[f"switch {name}"] = in_rack[facility.switches[name].rack]
    for device, detectors in at_once(calls).items():
        for each in () if isinstance(detectors, CannotJudge) else detectors:
            if each.wet:
                said = f"leak detector {each.name} of {device} reports a leak ({each.detail})"
                fix = "cut its power, close its coolant lines, and load nothing in its rack"
                yield Problem(LEAK, f"{said}; {fix}"), beside[device]
