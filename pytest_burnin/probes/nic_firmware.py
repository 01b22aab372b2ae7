"""The firmware of a server's NICs."""

from __future__ import annotations

from typing import Any

from pytest_burnin.probes.ports import ports


def nic_firmware() -> list[dict[str, Any]]:
    """One entry for each physical PCI function. An RDMA device outranks its Ethernet interface."""
    by_address = {}
    for port in sorted(ports().values(), key=lambda port: port["kind"] != "ethernet"):
        if port["physical"]:
            by_address[port["pci"]] = {
                "name": port["device"],
                "version": port["firmware"],
                "board": port["board_id"] or port["model"],
                "rdma": port["kind"] != "ethernet",
            }
    return list(by_address.values())
