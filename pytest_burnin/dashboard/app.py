"""The dashboard's addresses."""

from __future__ import annotations

import time
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pytest_burnin.dashboard.reader import Reader
from pytest_burnin.pipeline import metrics


def application(path: Path) -> Starlette:
    reader = Reader(path)

    async def scrape(_: Request) -> Response:
        body = await reader.ask(lambda ledger: metrics.render(ledger, time.time()))
        return Response(body, headers={"Content-Type": metrics.CONTENT_TYPE})

    return Starlette(routes=[Route("/metrics", scrape)])
