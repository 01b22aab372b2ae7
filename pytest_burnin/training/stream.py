"""The user's data as one numbered run of batches, which can be put back to a saved place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from pytest_burnin.training.copies import freeze, thaw
from pytest_burnin.training.parts import has_state
from pytest_burnin.training.records import LoopError


class Drawn(NamedTuple):
    batch: Any
    epoch: int
    place: int  # within the epoch


def open_stream(data: Any) -> Stream:
    if has_state(data) and hasattr(data, "__iter__"):
        return LoaderStream(data)
    if hasattr(data, "__getitem__") and not isinstance(data, str | Mapping | IterableDataset):
        if hasattr(data, "__len__") and not len(data):
            raise ValueError("the data holds no batches")
        return Stream(data)
    fix = (
        "replace it with torchdata.stateful_dataloader.StatefulDataLoader, which takes the "
        "same arguments (pip install torchdata)"
        if isinstance(data, DataLoader)
        else "pass a loader with state_dict() and load_state_dict(), such as torchdata's "
        "StatefulDataLoader, or an object whose [i] is batch i"
    )
    raise TypeError(f"SpikeGuard cannot rewind a {type(data).__name__}: {fix}")


class Stream:
    """Over data whose [i] is batch i. Without a length it has one endless epoch."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.number = self.epoch = self.index = 0  # of the next batch

    def draw(self, epochs: int | None, *, load: bool = True) -> Drawn | None:
        """The next batch, or None at the end of the data."""
        while epochs is None or self.epoch < epochs:
            try:
                batch = self._next(load)
            except StopIteration:
                if not self.index:
                    return None  # a loader that runs only once
                self.epoch, self.index = self.epoch + 1, 0
            else:
                self.number, self.index = self.number + 1, self.index + 1
                return Drawn(batch, self.epoch, self.index - 1)
        return None

    def _next(self, load: bool) -> Any:
        if hasattr(self._data, "__len__") and self.index >= len(self._data):
            raise StopIteration
        return self._data[self.index] if load else None

    def save(self) -> dict[str, Any]:
        return {"place": [self.number, self.epoch, self.index]}

    def load(self, saved: dict[str, Any]) -> None:
        self.number, self.epoch, self.index = saved["place"]


class LoaderStream(Stream):
    """Over a loader with `state_dict`."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._iterator: Iterator[Any] | None = None
        self._anchor: dict[str, Any] | None = None

    def _set_epoch(self) -> None:
        # The user has no epoch loop in which to call this.
        batch_sampler = getattr(self._data, "batch_sampler", None)
        holders = [self._data, batch_sampler, getattr(batch_sampler, "sampler", None)]
        holders += [getattr(self._data, name, None) for name in ("sampler", "dataset")]
        for holder in {id(holder): holder for holder in holders}.values():
            if holder is not None and callable(getattr(holder, "set_epoch", None)):
                holder.set_epoch(self.epoch)

    def _open(self) -> Iterator[Any]:
        if self._iterator is None:
            self._set_epoch()
            self._iterator = iter(self._data)
        return self._iterator

    def _next(self, load: bool) -> Any:
        try:
            return next(self._open())
        except StopIteration:
            self._iterator = None
            raise

    def save(self) -> dict[str, Any]:
        # Loaders disagree on what a state between two epochs means. So that place is kept as
        # the last state within an epoch, and reached again by reading on from there.
        if self._iterator is not None or self._anchor is None:
            self._open()
            self._anchor = {**super().save(), "loader": freeze(self._data.state_dict())}
        return {**super().save(), "anchor": self._anchor}

    def load(self, saved: dict[str, Any]) -> None:
        self._anchor = anchor = saved["anchor"]
        super().load(anchor)
        self._iterator = None
        self._set_epoch()
        self._data.load_state_dict(thaw(anchor["loader"]))
        self._open()
        number, epoch, _ = saved["place"]
        while self.draw(epoch):
            pass
        if self.number != number:
            raise LoopError(f"the loader came back at batch {self.number}, not {number}")
