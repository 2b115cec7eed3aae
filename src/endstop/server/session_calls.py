"""The calls of sessions: each is generated once, and stored before any reply of it ends.

A call runs in a task of its own, which every attempt at it follows. So an SDK that timed out and
sends the request again gets the sample that is running, and not a second one.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from endstop.contract.completion import Completion
from endstop.off_loop import off_loop
from endstop.prepare import PreparedRequest
from endstop.server.chat_request import ChatRequest
from endstop.server.errors import HttpError
from endstop.server.generator import Generator, Parts, completion_in
from endstop.server.render import Rendered, Renderer, routing_key
from endstop.server.repeats import check_repeats
from endstop.server.reply_format import ReplyHead
from endstop.server.stored_responses import history_through, unknown_response
from endstop.sessions.next_prompt import NextPrompt
from endstop.sessions.store import Attempt, Call, SessionStore
from endstop.sessions.turns import first_new_expert_row

RETRY_SECONDS = 10.0  # for which a call goes on with no client. The SDKs wait 8 at most.
_MOST_UNANSWERED = 1 << 14


class Sessions:
    """The store, and the calls that are not in it yet."""

    def __init__(self, store: SessionStore, renderer: Renderer, generator: Generator) -> None:
        self.store, self.renderer, self.generator = store, renderer, generator
        self._running: dict[tuple[str, bytes], list[SessionCall]] = {}  # by session and body
        # Where the newest call was never stored, so that a retry must not get an older one's reply.
        self.unanswered: dict[tuple[str, bytes], None] = {}

    def call(
        self, session_id: str, attempt: Attempt, read: Callable[[], ChatRequest], head: ReplyHead
    ) -> "SessionCall":
        """The running call that this attempt repeats, or else a new one."""
        key = session_id, attempt.body_key
        calls = self._running.setdefault(key, [])
        if same := [each for each in calls if attempt.repeats(*each.attempt[:2])]:
            return min(reversed(same), key=lambda each: each.listeners)
        calls.append(call := SessionCall(self, session_id, attempt, read, head))
        return call

    def forget(self, session_id: str, call: "SessionCall") -> None:
        """No later attempt follows it."""
        key = session_id, call.attempt.body_key
        if call in (calls := self._running.get(key, [])):
            calls.remove(call)
            if not calls:
                del self._running[key]

    async def delete(self, session_id: str) -> None:
        """Its running calls will fail, so no later request may follow one."""
        await off_loop(partial(self.store.delete, session_id))
        self._running = {key: each for key, each in self._running.items() if key[0] != session_id}

    def note_outcome(self, session_id: str, attempt: Attempt, is_stored: bool) -> None:
        self.unanswered.pop((session_id, attempt.body_key), None)
        if not is_stored:
            self.unanswered[session_id, attempt.body_key] = None
        if len(self.unanswered) > _MOST_UNANSWERED:
            del self.unanswered[next(iter(self.unanswered))]

    def count_tokens(self, session_id: str, request: ChatRequest) -> int:
        session = self.store.find(session_id)
        next_prompt = NextPrompt(self.store, session, self.renderer.policy.parses_reasoning)
        request = self.whole(session, request)
        return len(self.renderer.chat_prompt(request, render=next_prompt.render))

    def whole(self, session: int | None, request: ChatRequest) -> ChatRequest:
        if request.previous_id:
            earlier = session and self.store.messages_through(session, request.previous_id)
            if not earlier:
                raise unknown_response(request.previous_id, "This session has not stored it.")
            request = request.after(earlier)
        return request.escaping().with_logprobs()


class SessionCall:
    """A `Source` for each of its attempts, once `rendered` has returned."""

    def __init__(
        self,
        sessions: Sessions,
        session_id: str,
        attempt: Attempt,
        read: Callable[[], ChatRequest],
        head: ReplyHead,
    ) -> None:
        self.attempt, self.head, self.listeners = attempt, head, 0
        self._sessions, self._session_id = sessions, session_id
        self._parts: list[Parts] = []
        self._is_over, self._news = False, asyncio.Event()
        self._error: Exception | None = None
        self._task: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._rendering = asyncio.ensure_future(off_loop(partial(self._render, read)))
        self._rendering.add_done_callback(self._after_rendering)

    async def rendered(self) -> Rendered:
        return await asyncio.shield(self._rendering)

    async def parts(
        self, requests: list[PreparedRequest], streamed: bool
    ) -> AsyncGenerator[Parts, None]:
        if not (self._task or self._is_over):
            self._task = asyncio.ensure_future(self._run(requests, streamed))
        self.listeners, sent = self.listeners + 1, 0
        if self._timer:
            self._timer.cancel()
        try:
            while sent < len(self._parts) or not self._is_over:
                if sent == len(self._parts):
                    self._news.clear()
                    await self._news.wait()
                else:
                    ready, sent = self._parts[sent:], len(self._parts)
                    yield [part for parts in ready for part in parts]
            if self._error:
                raise self._error
        finally:
            self.listeners -= 1
            self._await_a_retry()

    def _render(self, read: Callable[[], ChatRequest]) -> Rendered:
        """In a thread. A call that is stored already is over."""
        store, renderer, attempt = self._sessions.store, self._sessions.renderer, self.attempt
        session = store.find(self._session_id)
        request = self._request = self._sessions.whole(session, read())
        if (self._session_id, attempt.body_key) in self._sessions.unanswered:
            attempt = attempt._replace(is_retry=False)
        may_repeat = attempt.is_retry or attempt.idempotency_key
        if session and may_repeat and (stored := store.earlier_attempt(session, attempt)):
            return self._replay(request, *stored)
        self._next_prompt = NextPrompt(store, session, renderer.policy.parses_reasoning)
        rendered = renderer.chat(request, self._next_prompt.render)
        check_repeats(rendered.params.n * len(rendered.prompts[0]))  # as its trajectories will
        self._session, self._warnings = session or store.open(self._session_id), rendered.warnings
        if (params := rendered.requests[0].sample.params).return_routed_experts:
            start = first_new_expert_row(self._next_prompt.parent_end(rendered.prompts[0]))
            rendered = rendered.with_sample(
                params=params.model_copy(update={"routed_experts_start": start})
            )
        return self._of_this_call(rendered)

    def _replay(self, request: ChatRequest, call: Call, completions: list[Completion]) -> Rendered:
        self.head = self.head._replace(reply_id=call.response_id, created=call.created)
        prompt = completions[0].prompt_token_ids
        rendered = self._of_this_call(self._sessions.renderer.chat(request, lambda *_: prompt))
        assert rendered.reader
        for completion in completions:
            completion.params, completion.reply_reader = rendered.params, rendered.reader
        self._parts, self._is_over = [completions], True
        return replace(rendered, warnings=call.warnings)

    def _of_this_call(self, rendered: Rendered) -> Rendered:
        assert rendered.reader
        reader = replace(rendered.reader, reply_id=self.head.reply_id)
        session = routing_key(self._session_id)
        return rendered.with_sample(reply=reader, session=session, outlives_aborts=True)

    def _after_rendering(self, rendering: "asyncio.Future[Rendered]") -> None:
        if rendering.cancelled() or rendering.exception():
            self._forget()
            del self._rendering  # its traceback holds this call, and the cycle would keep the body
        elif self._is_over:
            self._forget()
        else:
            self._await_a_retry()

    def _forget(self) -> None:
        self._sessions.forget(self._session_id, self)

    def _await_a_retry(self) -> None:
        if not (self.listeners or self._is_over):
            self._timer = asyncio.get_running_loop().call_later(RETRY_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._forget()
        if self._task:
            self._task.cancel()

    async def _run(self, requests: list[PreparedRequest], streamed: bool) -> None:
        """The part that ends each sample is held back until all are stored."""
        last_parts: Parts = []
        is_stored = False
        try:
            async with aclosing(self._sessions.generator.parts(requests, streamed)) as ready:
                async for parts in ready:
                    last_parts = [*last_parts, *filter(completion_in, parts)]
                    if others := [part for part in parts if not completion_in(part)]:
                        self._parts.append(others)
                        self._news.set()
            completions = [*filter(None, map(completion_in, last_parts))]
            if any(each.finish_reason == "abort" for each in completions):
                raise HttpError.stopped()
            await off_loop(partial(self._store, sorted(completions, key=lambda each: each.index)))
            self._parts.append(last_parts)
            is_stored = True
        except Exception as error:
            self._error = error
        finally:
            self._is_over = True
            self._sessions.note_outcome(self._session_id, self.attempt, is_stored)
            self._forget()
            self._news.set()

    def _store(self, completions: list[Completion]) -> None:
        request, next_prompt, (_, reply_id, created) = self._request, self._next_prompt, self.head
        messages = history_through(request, completions[0]) if request.is_stored else ()
        call = Call(
            reply_id, created, self.attempt, self._warnings, messages, next_prompt.arguments
        )
        turns = [next_prompt.new_turn(completion, reply_id) for completion in completions]
        self._sessions.store.record(self._session, call, turns)
