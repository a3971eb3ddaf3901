"""Follows a deployment's head, which may be on another host after a fault."""

import asyncio
import contextlib
from collections.abc import Callable
from http import HTTPStatus

from trtd._aio import in_thread
from trtd._findings import TrtdError
from trtd._gateway.chat import ApiError
from trtd._gateway.triton import Triton

# Returns Triton's gRPC endpoint and the generation, or None between generations. It may block.
Locate = Callable[[], tuple[str, int] | None]
_INTERVAL = 0.25


class HeadFollower:
    """Holds the client for the Triton of the latest generation that is known."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        self._place: tuple[str, int] | None = None
        self._triton: Triton | None = None

    @property
    def triton(self) -> Triton:
        if self._triton is None:
            message = "The model has not been launched. `trtctl status` says why."
            raise ApiError(HTTPStatus.SERVICE_UNAVAILABLE, message)
        return self._triton

    async def look(self) -> None:
        """Take up a new generation, and end the requests to the old: its host may be silent."""
        place = await in_thread(self._locate)
        if place and place != self._place:
            old, self._place, self._triton = self._triton, place, Triton(place[0])
            if old:
                await old.close()

    async def follow(self) -> None:
        """Look until cancelled. While this host's daemon is away, keep to the last known head."""
        while True:
            await asyncio.sleep(_INTERVAL)
            with contextlib.suppress(TrtdError, OSError):
                await self.look()

    async def close(self) -> None:
        if self._triton:
            await self._triton.close()
