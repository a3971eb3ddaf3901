"""The editions that a member has read. It surveys its host for the one that is pinned."""

from collections.abc import Callable, Collection
from functools import partial

from trtd._findings import Finding
from trtd._gang.pin import Edition
from trtd._host import edition as editions
from trtd._host.edition import Reading
from trtd._host.survey import Survey, Surveyor
from trtd._plan.placement import Pins
from trtd._spec.schema import Spec

_SPARE = 2  # readings of reloads whose pin has yet to arrive


class Shelf:
    def __init__(self, host: str, needed: Callable[[], Collection[str]]) -> None:
        self._host = host
        self._needed = needed
        self._readings: dict[str, Reading] = {}
        # The last is used again, since it remembers calls that hang.
        self._surveyor: Surveyor | None = None
        self._subject: tuple[object, ...] = ()

    def get(self, key: str) -> Reading | None:
        return self._readings.get(key)

    def put(self, key: str, reading: Reading) -> None:
        self._readings.pop(key, None)
        self._readings[key] = reading
        needed = self._needed()
        for unused in [each for each in self._readings if each not in needed][:-_SPARE]:
            del self._readings[unused]

    async def survey(
        self, spec: Spec, pinned: Edition | None, conditions: tuple[Finding, ...]
    ) -> tuple[Survey, Edition]:
        kept = self.get(pinned.key) if pinned else None
        survey = await self._surveyor_for(spec, pinned, kept).survey(conditions)
        if survey.reading is None:
            pins = Pins(spec.head, spec.ranks_per_host)
            return survey, pinned or Edition(key="", revision="", pins=pins)
        edition = pinned or survey.reading.edition()
        if pinned is None or self.get(edition.key) is None:  # a reload may have put one meanwhile
            self.put(edition.key, survey.reading)
        if pinned and kept is None:  # the host was judged by a spec that may not be the edition's
            return await self.survey(spec, pinned, conditions)
        return survey, edition

    def _surveyor_for(self, spec: Spec, pinned: Edition | None, kept: Reading | None) -> Surveyor:
        if self._surveyor is None or self._subject != (spec, pinned, kept):
            self._subject = spec, pinned, kept
            if kept:
                then = editions.for_launch(spec, kept, self._host)
                self._surveyor = Surveyor(then, self._host, read=kept.intact)
            else:
                find = partial(editions.find, spec, pinned) if pinned else None
                self._surveyor = Surveyor(spec, self._host, read=find)
        return self._surveyor
