"""What a ruling on a training run says to a technician."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_burnin.checks.training.divergence import NOT_DETERMINISTIC, Parting, Ruling, drift
from pytest_burnin.results.numbers import number


def _percent(share: float) -> str:
    return f"{number(100 * share, 2)}%"


def _parting(ruling: Ruling, partings: Sequence[Parting]) -> Parting | None:
    step = ruling.step
    return next((parting for parting in partings if parting["step"] == step), None)


def _where(ruling: Ruling, partings: Sequence[Parting]) -> str:
    parting = _parting(ruling, partings)
    place = f"step {ruling.step:,} of {len(ruling.run['digests']):,}"
    return f"{place}, in {parting['tensor']}" if parting else place


def describe_failure(ruling: Ruling, partings: Sequence[Parting], witness: str | None) -> str:
    """`witness` names a healthy device whose run is the ruling's reference."""
    whose = f"{witness}'s" if witness else "its own replay"
    clauses = [f"its training first differed from {whose} at {_where(ruling, partings)}"]
    parting = _parting(ruling, partings)
    measured = parting["measured"] if parting else None
    if measured and measured["against"] == ruling.reference["digests"][ruling.step - 1]:
        wrong, elements, error = measured["wrong"], measured["elements"], measured["gradient_error"]
        clauses[0] += f": {wrong:,} of {elements:,} elements ({_percent(wrong / elements)})"
        how = "not finite" if error is None else f"off by {_percent(error)} of their norm"
        clauses.append(f"that step's gradients were {how}")
    losses = zip(ruling.run["losses"], ruling.reference["losses"], strict=True)
    gaps = [abs(own / theirs - 1) for own, theirs in losses if own and theirs]
    if None in ruling.run["losses"]:
        clauses.append(f"its loss was not finite at step {ruling.run['losses'].index(None) + 1:,}")
    elif gaps:
        clauses.append(f"its loss was off by at most {_percent(max(gaps))}")
    if ended := drift(ruling.run, ruling.reference).get(len(ruling.run["digests"])):
        clauses.append(f"its weights ended about {_percent(ended)} of their norm away")
    return "; ".join(clauses)


def describe_parting(parting: Parting) -> str:
    """All that is known while the run goes on."""
    said = f"its training first differed from the majority's at step {parting['step']:,}"
    said += f", in {parting['tensor']}"
    if measured := parting["measured"]:
        said += f": {measured['wrong']:,} of {measured['elements']:,} elements"
    return said


def describe_doubt(ruling: Ruling, partings: Sequence[Parting], alone: bool) -> tuple[str, str]:
    """The signature and the sentence, for a ruling that neither clears nor blames a device."""
    if ruling.kind == "not_finite":
        return "training.not_finite", (
            "the runs that agree reached NaN or infinity, so they prove nothing and blame no "
            "device; try another --burnin-seed, and another server"
        )
    if ruling.kind == "tied":
        return "training.vote_tied", (
            f"its training repeats, and so does another device's, but they differ from "
            f"{_where(ruling, partings)}; one is wrong, but which is not isolated without a vote "
            "among servers"
        )
    who = "it does" if alone else "most devices do"
    return NOT_DETERMINISTIC, (
        f"{who} not get the same bits in a replay, from {_where(ruling, partings)}; that looks "
        "like a set-up that is not deterministic, so no device is blamed; try the same torch and "
        "driver on a server that is known to be good"
    )
