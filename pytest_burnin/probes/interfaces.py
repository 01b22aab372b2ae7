"""Ethernet interfaces, as this process's network namespace has them."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path
from typing import Any

import psutil

from pytest_burnin.probes import host
from pytest_burnin.probes.host import count, read

_SIOCETHTOOL = 0x8946
_ETHTOOL_GDRVINFO = 3
_DRIVER_INFO = struct.Struct("I32s32s32s96x")  # command, driver, its version, firmware
_ETHERNET_TYPE = "1"
_BASIC_COUNTERS = {
    "rx_bytes": "bytes_recv",
    "rx_packets": "packets_recv",
    "rx_errors": "errin",
    "tx_bytes": "bytes_sent",
    "tx_packets": "packets_sent",
    "tx_errors": "errout",
    "rx_dropped": "dropin",
    "tx_dropped": "dropout",
}


def ethernet() -> dict[str, dict[str, Any]]:
    found = {}
    addresses = psutil.net_if_addrs()
    for name, stats in sorted(psutil.net_if_stats().items()):
        mac = _mac(addresses.get(name, []))
        # Loopback's is all zeros, and IP over InfiniBand's is longer.
        if len(mac) != 17 or not mac.strip("0:"):
            continue
        folder = _folder(name, mac)
        if folder and read(folder / "type") not in (None, _ETHERNET_TYPE):
            continue
        # Older releases of psutil cannot count past 65 Gb/s.
        megabits = (count(folder / "speed") if folder else None) or stats.speed
        driver, firmware = _driver_and_firmware(name)
        ids = [read(folder / "device" / key) if folder else None for key in ("vendor", "device")]
        found[name] = {
            "kind": "ethernet",
            "device": name,
            "port": 1,
            "up": stats.isup,
            "state": "up" if stats.isup else "down",
            "rate_gbit": megabits / 1000 if stats.isup and megabits > 0 else None,
            "firmware": firmware,
            "board_id": None,
            "model": ":".join(each.removeprefix("0x") for each in ids if each) or driver,
            **place(folder),
            "netdev": name,
            "address": _address(addresses[name]),
            "counters": _counters(name, folder),
        }
    return found


def place(folder: Path | None) -> dict[str, Any]:
    """Where the card behind a folder of /sys/class is. A virtual function is not physical."""
    device = Path(os.path.realpath(folder / "device")) if folder else None
    if not device or not host.PCI_ADDRESS.fullmatch(device.name):
        return {"physical": False, "pci": None, "path": None, "numa_node": None}
    return {
        "physical": not (device / "physfn").exists(),
        "pci": device.name,
        "path": str(device),
        "numa_node": count(device / "numa_node"),
    }


def address(name: str) -> str | None:
    return _address(psutil.net_if_addrs().get(name, []))


def counters(name: str) -> dict[str, int | None]:
    return _counters(name, _folder(name, _mac(psutil.net_if_addrs().get(name, []))))


def _mac(addresses: list[Any]) -> str:
    return next((each.address for each in addresses if each.family == psutil.AF_LINK), "")


def _address(addresses: list[Any]) -> str | None:
    usable = (
        each.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for each in addresses
        if each.family == family and not each.address.startswith("fe80:")
    )
    return next(usable, None)


def _folder(name: str, mac: str) -> Path | None:
    """/sys may have been mounted in another namespace, whose eth0 is not ours."""
    folders = (root / "sys/class/net" / name for root in (host.ROOT, Path("/")))
    return next((f for f in folders if f.is_dir() and read(f / "address") in (None, mac)), None)


def _counters(name: str, folder: Path | None) -> dict[str, int | None]:
    if not folder:
        basic = psutil.net_io_counters(pernic=True, nowrap=False).get(name)
        found = {ours: getattr(basic, theirs, None) for ours, theirs in _BASIC_COUNTERS.items()}
        return found | {"carrier_changes": None}
    own = {file.name: count(file) for file in sorted(folder.glob("statistics/*"))}
    own["carrier_changes"] = count(folder / "carrier_changes")
    # A VLAN or a bond does not see the errors and flaps of the wires beneath it.
    if lower := [_counters(name, below) for below in folder.glob("lower_*")]:
        for key in own:
            if key.endswith("_errors") or key == "carrier_changes":
                values = [each.get(key) for each in lower]
                own[key] = None if None in values else sum(filter(None, values))
    return own


def _driver_and_firmware(name: str) -> tuple[str | None, str | None]:
    answer = ctypes.create_string_buffer(_DRIVER_INFO.pack(_ETHTOOL_GDRVINFO, b"", b"", b""))
    request = struct.pack("16sP16x", os.fsencode(name), ctypes.addressof(answer))
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            fcntl.ioctl(handle, _SIOCETHTOOL, request)
    except OSError:
        return None, None
    driver, _, firmware = (
        text.partition(b"\0")[0].decode(errors="replace").strip()
        for text in _DRIVER_INFO.unpack_from(answer.raw)[1:]
    )
    return driver or None, None if firmware in ("", "N/A") else firmware
