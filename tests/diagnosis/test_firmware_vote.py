"""Which of like parts has the odd firmware."""

import pytest

from pytest_burnin.diagnosis.hardware.firmware import FirmwareVote, Image, Sort


def standings(versions, optional=False):
    """`versions` has a word for each server, with a letter for each part. A dash is unread."""
    sort = Sort("host", "vbios", "VBIOS", "H100")
    hosts = {f"n{place}": word for place, word in enumerate(versions.split())}
    election = FirmwareVote(
        Image(host, f"GPU {place}", sort, letter.strip("-") or None, optional=optional)
        for host, word in hosts.items()
        for place, letter in enumerate(word)
    )
    return " ".join("+".join(r.standing for r in election.comparisons(host)) for host in hosts)


@pytest.mark.parametrize(
    ("versions", "optional", "expected"),
    [
        ("a", False, "lone"),
        ("a b", False, "tied tied"),
        ("a a b c", False, "tied tied tied tied"),
        ("a a bbb", False, "match match odd+odd+odd"),
        ("aab", False, "match+match+odd"),
        ("aa aa a", False, "match+match match+match match+unlisted"),
        ("- -", False, "unread unread"),
        ("- -", True, "unreported unreported"),
        ("a a -", True, "match match unread"),
    ],
)
def test_the_vote(versions, optional, expected):
    assert standings(versions, optional) == expected
