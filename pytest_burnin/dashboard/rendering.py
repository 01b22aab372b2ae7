"""The templates' environment. All that they print is escaped."""

from __future__ import annotations

import functools
import re
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from pytest_burnin.reports.campaign_text import listed
from pytest_burnin.reports.messages import SIMULATED, printable
from pytest_burnin.reports.work_order import families_of
from pytest_burnin.results.clock import timestamp
from pytest_burnin.results.numbers import counted, duration, number

STATIC = Path(__file__).parent / "static"

_DAY = 86_400
_COMMAND = re.compile(r"`(burnin [^`]+)`|(?<=: )(burnin [\w -]+)$")
_STAGE_NAMES = {"l10": "L10", "l11": "L11", "l12": "L12"}
_SIGNS = {"l10": "10", "l11": "11", "l12": "12", "ready": "✓", "repair": "✕", "retired": "—"}


@functools.cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
        auto_reload=False,
    )
    made.globals |= {"SIGNS": _SIGNS, "SIMULATED": SIMULATED}
    made.filters |= {
        "age": _age,
        "commands": _with_commands,
        "counted": counted,
        "families": families_of,
        "hosts": lambda hosts: listed(list(hosts)),
        "moment": lambda time: timestamp(time).replace("T", " ").replace("Z", " UTC"),
        "number": lambda value: number(value, 4),
        "stage": lambda stage: _STAGE_NAMES.get(stage, stage.capitalize()),
        "thousands": "{:,}".format,
    }
    return made


def render(template: str, **values: object) -> bytes:
    return printable(environment().get_template(template).render(values)).encode()


def _age(seconds: float) -> str:
    days, rest = divmod(max(0, round(seconds)), _DAY)
    return f"{days}d{rest // 3600:02}h" if days > 1 else duration(days * _DAY + rest)


def _with_commands(sentence: str) -> Markup:
    return Markup(_COMMAND.sub(r"<code>\1\2</code>", str(escape(sentence))))
