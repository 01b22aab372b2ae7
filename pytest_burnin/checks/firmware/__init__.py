"""Firmware versions, against pins and against like parts."""
