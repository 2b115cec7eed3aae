"""The trainer's routes: reading and rewarding sessions, and changing the weights."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from pydantic import BaseModel, ConfigDict, Field, StrictInt
from starlette.responses import Response

from endstop.async_llm import AsyncLLM
from endstop.contract.errors import CheckpointError
from endstop.contract.names import quote
from endstop.off_loop import off_loop
from endstop.server.auth_and_limits import needs_admin_key
from endstop.server.encoding import encoded, encoded_in_pieces, json_response
from endstop.server.errors import HttpError
from endstop.server.session_calls import Sessions

SESSION = "/sessions/{session_id}"
_MAX_ID_LENGTH, _MAX_PAGE = 256, 10_000
_FOR_THE_ADMIN: dict[str, Any] = {"dependencies": [Depends(needs_admin_key)]}

Version = Annotated[str, Field(pattern=r"^[ -~]{1,256}$")] | StrictInt | None


async def check_session_id(session_id: str) -> None:
    if len(session_id) > _MAX_ID_LENGTH or not session_id.isprintable():
        raise HttpError(
            400,
            f"A session's id is up to {_MAX_ID_LENGTH} printable characters, not "
            f"{quote(session_id)}.",
        )


class _Strict(BaseModel):
    """A mistyped field would be a reward or a version lost in silence."""

    model_config = ConfigDict(extra="forbid")


class RewardBody(_Strict):
    """`null` takes a reward away."""

    reward: Annotated[float, Field(allow_inf_nan=False)] | None


class ResumeBody(_Strict):
    """A `version` declares that the trainer has pushed new weights to the engines."""

    version: Version = None


class UpdateBody(_Strict):
    """A folder that the engines can read."""

    weight_dir: Annotated[str, Field(pattern=r"^[^\x00]{1,4096}$")]
    version: Version = None


class SessionRoutes:
    """Each waits for the store in a thread."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions, self._store = sessions, sessions.store

    def add_to(self, router: APIRouter) -> None:
        router.get("/sessions", **_FOR_THE_ADMIN)(self.list_sessions)
        router.get(SESSION, **_FOR_THE_ADMIN)(self.read_session)
        router.delete(SESSION, **_FOR_THE_ADMIN)(self.delete_session)
        router.post(f"{SESSION}/reward", **_FOR_THE_ADMIN)(self.reward_session)

    async def list_sessions(
        self, after: str = "", limit: Annotated[int, Query(ge=1, le=_MAX_PAGE)] = 1000
    ) -> Response:
        found = await off_loop(partial(self._store.summaries, after, limit + 1))
        return json_response(encoded({"sessions": found[:limit], "has_more": len(found) > limit}))

    async def read_session(self, session_id: str) -> Response:
        return json_response(
            await off_loop(lambda: encoded_in_pieces(self._store.read(session_id)))
        )

    async def delete_session(self, session_id: str) -> Response:
        await self._sessions.delete(session_id)
        return json_response(encoded({"id": session_id, "deleted": True}))

    async def reward_session(self, session_id: str, body: RewardBody) -> Response:
        await off_loop(partial(self._store.set_reward, session_id, body.reward))
        return json_response(encoded({"id": session_id, "reward": body.reward}))


class WeightRoutes:
    """One runs at a time, so that a resume cannot overtake an update."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._lock = llm, asyncio.Lock()

    def add_to(self, router: APIRouter) -> None:
        handlers: list[Callable[..., Any]] = [self.pause, self.resume, self.update_weights]
        for handler in handlers:
            router.post(f"/{handler.__name__}", **_FOR_THE_ADMIN)(handler)

    async def pause(self) -> Response:
        async with self._lock:
            await self._llm.pause_generation()
        return self._state()

    async def resume(self, body: ResumeBody | None = None, version: str | None = None) -> Response:
        """The version may also be in the query."""
        given = (body or ResumeBody()).version
        label = version if given is None else str(given)
        async with self._lock:
            await self._llm.resume_generation(label)
        return self._state(label)

    async def update_weights(self, body: UpdateBody) -> Response:
        label = None if body.version is None else str(body.version)
        async with self._lock:
            try:
                return self._state(await self._llm.update_weights(body.weight_dir, label))
            except (CheckpointError, OSError) as error:
                raise HttpError(400, str(error)) from None

    def _state(self, version: str | None = None) -> Response:
        told = {} if version is None else {"version": version}
        return json_response(encoded({"paused": self._llm.is_paused, **told}))
