"""GET requests to one Redfish service, with Basic authentication. There is no other verb."""

from __future__ import annotations

import contextlib
import email.utils
import functools
import json
import os
import queue
import re
import socket
import ssl
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from pytest_burnin.formats.redfish import Resource
from pytest_burnin.probes.bmc import access
from pytest_burnin.results.faults import CannotJudge
from pytest_burnin.spec.facility import Login

if TYPE_CHECKING:  # it takes a tenth of a second to import, and most processes ask no BMC
    import httpx

REQUEST_SECONDS = 20.0
_SECONDS_TO_CONNECT = 10
_SECONDS_BEFORE_A_RETRY = 0.2
_LONGEST_RETRY_AFTER = 600.0
_MOST_BYTES = 32 * 2**20
_MOST_REDIRECTS = 3
_TRANSIENT = (500, 502, 504)
_BUSY = (429, 503)
_MOST_TRIES = 6  # whose pauses double, and come to six seconds


class _Answer(NamedTuple):
    status: int
    location: str
    resource: Resource | None
    retry_after: float | None = None


class Https:
    def __init__(self, address: str, login: Login) -> None:
        self._address, self._login = address, login
        self._client: httpx.Client | None = None
        self.turns = access.Turns()
        self.logged_in = False
        self._unavailable_until: dict[str, float] = {}  # by link

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def get(self, link: str, deadline: float, *, anonymous: bool = False) -> Resource | None:
        """None if there is no such resource, or none for an anonymous caller."""
        self.turns.check()
        for tries in range(_MOST_TRIES):
            # Out of turn, and never for all the time that is left: the rest may still be served.
            now = time.monotonic()
            if (wait := self._unavailable_until.get(link, 0) - now) > max(0, deadline - now) / 2:
                raise access.bad_answer(f"It says that {link} is unavailable (HTTP 503)")
            time.sleep(max(0, wait))
            with self.turns.take(deadline):
                url, answer = self._follow(link, anonymous, deadline)
                if answer.status in (401, 403) and anonymous:
                    return None
                if not self._is_worth_another_try(link, answer, tries):
                    break
        if answer.status in (404, 405, 501):
            return None
        if answer.status == 403:
            raise access.ResourceProblem(
                f"The account may not read {url.path}; give it a role that may.",
                signature="bmc.forbidden",
            )
        if answer.status != 200:
            raise access.bad_answer(f"It answered HTTP {answer.status} for {url.path}")
        if answer.resource is None:
            raise access.bad_answer(f"Its answer for {url.path} is not a Redfish resource")
        return answer.resource

    def _follow(self, link: str, anonymous: bool, deadline: float) -> tuple[httpx.URL, _Answer]:
        url = _within(_origin(self._address), link)
        login = access.credentials(self._login)
        for _ in range(_MOST_REDIRECTS + 1):
            answer = self._ask_twice(url, None if anonymous else login, deadline)
            if not (300 <= answer.status < 400 and answer.location):
                break
            url = _within(url, answer.location)
        return url, answer

    def _is_worth_another_try(self, link: str, answer: _Answer, tries: int) -> bool:
        if answer.status == 401 or (answer.status == 403 and not self.logged_in):
            if not self.turns.forgive():
                raise self.turns.refused(f"It refused the login (HTTP {answer.status})")
            return tries < len(access.SECONDS_AFTER_A_STRAY_REFUSAL)
        if answer.status == 200 and self.logged_in:
            self.turns.accepted()
        pause = max(answer.retry_after or 0, _SECONDS_BEFORE_A_RETRY * 2**tries)
        if answer.status == 429:
            self.turns.hold_off(pause)
        elif answer.status == 503:  # it may be of one board behind the BMC
            self._unavailable_until[link] = time.monotonic() + pause
        return answer.status in _BUSY

    def _ask_twice(
        self, url: httpx.URL, login: tuple[str, access.Secret] | None, deadline: float
    ) -> _Answer:
        answer = self._ask(url, login, deadline)
        transient = isinstance(answer, CannotJudge) or answer.status in _TRANSIENT
        if transient and deadline - time.monotonic() > 2 * _SECONDS_BEFORE_A_RETRY:
            time.sleep(_SECONDS_BEFORE_A_RETRY)
            answer = self._ask(url, login, deadline)
        if isinstance(answer, CannotJudge):
            raise answer from None
        return answer

    def _ask(
        self, url: httpx.URL, login: tuple[str, access.Secret] | None, deadline: float
    ) -> _Answer | CannotJudge:
        """In a thread: httpx times each read alone, and does not time a name's look-up at all."""
        import httpx

        client = self._client = self._client or httpx.Client(
            verify=_context(self._login),
            trust_env=False,
            timeout=httpx.Timeout(REQUEST_SECONDS, connect=_SECONDS_TO_CONNECT),
            headers={"Accept": "application/json", "OData-Version": "4.0"},
        )
        answers: queue.SimpleQueue[_Answer | CannotJudge] = queue.SimpleQueue()
        threading.Thread(
            target=lambda: answers.put(_exchange(client, url, login)), name="redfish", daemon=True
        ).start()
        with contextlib.suppress(queue.Empty):
            return answers.get(timeout=max(0, min(REQUEST_SECONDS, deadline - time.monotonic())))
        self.close()  # which ends the thread at its next read
        return access.too_slow()


def _exchange(
    client: httpx.Client, url: httpx.URL, login: tuple[str, access.Secret] | None
) -> _Answer | CannotJudge:
    """It never raises, since httpx's frames and exceptions hold the password."""
    try:
        auth = (login[0], login[1].reveal()) if login else None
        with client.stream("GET", url, auth=auth) as response:
            if response.status_code != 200:
                location = response.headers.get("Location", "")
                return _Answer(response.status_code, location, None, _retry_after(response.headers))
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > _MOST_BYTES:
                    return access.bad_answer(f"Its answer for {url.path} is too large")
    except Exception as error:
        return _explained(error)
    with contextlib.suppress(ValueError, RecursionError):
        resource = json.loads(body.decode("utf-8-sig", "replace"), strict=False)
        if isinstance(resource, dict) and "error" not in resource:
            return _Answer(200, "", resource)
    return _Answer(200, "", None)


def _retry_after(headers: httpx.Headers) -> float | None:
    """In seconds. A date is by the BMC's own clock, which may be years out."""
    written = headers.get("Retry-After", "").strip()
    if re.fullmatch("[0-9]{1,9}", written):
        return min(float(written), _LONGEST_RETRY_AFTER)
    then, now = (email.utils.parsedate_tz(each) for each in (written, headers.get("Date", "")))
    if not then or not now:
        return None
    return min(email.utils.mktime_tz(then) - email.utils.mktime_tz(now), _LONGEST_RETRY_AFTER)


def _explained(error: BaseException) -> CannotJudge:
    """In our own words, since the library's can hold the address."""
    import httpx

    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    why = "no answer" if isinstance(error, httpx.TimeoutException) else "the connection broke"
    for cause in () if isinstance(error, httpx.TimeoutException) else causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            other = "mismatch" in cause.verify_message
            why = "it is for another name" if other else cause.verify_message
            return CannotJudge(
                f"Its TLS certificate is not trusted ({why}); name its issuer in `ca_file`, "
                "or set `verify_tls: false`.",
                signature="bmc.tls",
            )
        if type(cause) is ssl.SSLError:
            return CannotJudge(
                f"TLS failed ({cause.reason}); check that the port serves HTTPS, at 1.2 or later.",
                signature="bmc.tls",
            )
        if isinstance(cause, socket.gaierror):
            why = "its name is not known"
        elif isinstance(cause, OSError) and cause.errno and not isinstance(cause, ssl.SSLError):
            why = os.strerror(cause.errno).lower()
    return CannotJudge(
        f"It cannot be reached ({why}); check its address and the management network.",
        signature="bmc.unreachable",
    )


def _origin(address: str) -> httpx.URL:
    import httpx

    if address.lower().startswith("http://"):
        raise CannotJudge(
            "Its address is plain HTTP, which would send the password in clear; use https.",
            signature="bmc.bad_address",
        )
    host, port = access.host_and_port(re.sub(r"(?i)^https://|(/redfish(/v1)?)?/?$", "", address))
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        return httpx.URL(f"https://{f'[{host}]' if ':' in host else host}:{port or 443}/")
    raise access.bad_address()


def _within(base: httpx.URL, link: str) -> httpx.URL:
    import httpx

    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = base.join(link)
        if (url.scheme, url.host, url.port or 443) == (base.scheme, base.host, base.port or 443):
            return base.copy_with(raw_path=url.raw_path)
    raise access.bad_answer("It points to another address, where the password is not sent")


def _context(login: Login) -> ssl.SSLContext | bool:
    if login.verify_tls is False:
        return False
    if not login.ca_file:
        return _system_context()
    try:
        context = ssl.create_default_context(cafile=login.ca_file)
    except OSError:
        raise CannotJudge(
            f"The file {login.ca_file} is missing or holds no PEM certificate; correct `ca_file`.",
            signature="bmc.tls",
        ) from None
    # The file may hold the BMC's own certificate, and those are seldom strictly conformant.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@functools.cache
def _system_context() -> ssl.SSLContext:
    """One for the whole fleet, since each holds a copy of the system's certificates."""
    return ssl.create_default_context()
