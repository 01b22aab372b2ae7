"""PCI addresses. Every probe imports this, so it imports nothing itself."""

PCI_SLOT = r"(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"  # with no function


def pci_address(address: str) -> str:
    """As sysfs and lspci write it. NVML uses capitals and an eight-digit domain."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"
