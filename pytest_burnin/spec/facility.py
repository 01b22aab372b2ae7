"""What an inventory says of the things around its servers: BMCs, feeds, switches and rails."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from pytest_burnin.nvidia.cuda import nccl_network
from pytest_burnin.spec.layer import Several, Strict, Text

Words = Annotated[
    list[str],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]

_Login = TypeVar("_Login", bound="Login")


class Login(Strict):
    user: Text | None = None
    password_env: Text | None = None  # the name of a variable
    password_file: Text | None = None
    verify_tls: bool | None = None  # None: it is verified
    ca_file: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _holds_no_password(cls, written: Any) -> Any:
        keys = written if isinstance(written, dict) else {}
        if "password" in keys:
            raise ValueError(
                "a password would reach the reports; use password_env or password_file"
            )
        if keys.get("password_env") and keys.get("password_file"):
            raise ValueError("give password_env or password_file, not both")
        return written

    def found_from(self: _Login, folder: Path) -> _Login:
        files = {key: getattr(self, key) for key in ("password_file", "ca_file")}
        return self.model_copy(
            update={key: absolute(name, folder) for key, name in files.items() if name}
        )


class BmcSpec(Login):
    protocol: Literal["redfish", "ipmi"] = "redfish"
    address: Text | None = None  # with {host} in it; a server's own `bmc` attribute wins
    cipher_suite: Annotated[int, Field(ge=0, le=19)] | None = None  # for IPMI


class FeedSpec(Login):
    """A PDU or a power shelf that speaks Redfish. With no login of its own it has the BMCs'."""

    rack: Text
    address: Text


class SwitchSpec(Login):
    """Its firmware is read from Redfish at `address`, or is what `command` prints on the head."""

    names: Text  # a host list
    rack: Text | None = None
    kind: Literal["network", "nvlink"] = "network"
    model: Text | None = None  # switches of one kind and model should match
    address: Text | None = None  # with {switch} in it
    command: Words = Field(default_factory=list, repr=False)  # with {switch} in it

    @model_validator(mode="after")
    def _can_be_read_one_way(self) -> SwitchSpec:
        if bool(self.address) == bool(self.command):
            raise ValueError(
                "give either its Redfish 'address' or a 'command' that prints its version"
            )
        return self


class Wiring(Strict):
    # A server's compute ports in rail order: RDMA devices such as mlx5_0, or Ethernet interfaces.
    rails: Several[Text] = Field(default_factory=list)
    interface: Text | None = None  # on which the ranks of a job find each other
    cabling: Text | None = None  # a sheet
    # The IP header's whole byte, as NCCL_IB_TC and --tclass take it: four times the DSCP, plus ECN.
    traffic_class: Annotated[int, Field(ge=0, le=255)] | None = None
    service_level: Annotated[int, Field(ge=0, le=15)] | None = None

    @property
    def nccl_environment(self) -> dict[str, str]:
        return nccl_network(self.interface, self.traffic_class, self.service_level)


def absolute(name: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(name))
