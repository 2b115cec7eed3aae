"""What every path over HTTP shares."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import PositiveFloat

from endstop.backends.expected import Restart, ServedModel
from endstop.backends.options import parse_options
from endstop.backends.outside.connection import CommonOptions, Connection, likeliest
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.http_client import EventStream, HttpClient, skip_the_rest
from endstop.backends.outside.http_options import HttpOptions
from endstop.backends.outside.workers import ask_workers
from endstop.backends.protocol import Opening
from endstop.contract.completion import TopLogprobs
from endstop.contract.errors import (
    EndstopError,
    EngineError,
    EngineUnavailableError,
    RefusedError,
    SettingError,
)
from endstop.contract.replay import KeptSet
from endstop.contract.sample import Chunk

_ROUTING_HEADERS = ("x-session-id", "x-smg-routing-key")  # vllm-router's and sglang-router's


class ServerOptions(CommonOptions, HttpOptions):
    """The options of an engine that is reached over HTTP."""

    health_timeout: PositiveFloat = 60
    served_model_name: str | None = None


def token_id_in(name: str) -> int:
    return int(name.removeprefix("token_id:"))


class Reading:
    """The state of one reply. A connection's `read` adds each event's tokens to `chunk`."""

    def __init__(self, leg: Leg) -> None:
        self.leg = leg
        self.top_count, self.prompt_top_count = leg.params.logprobs, leg.params.prompt_logprobs
        self.wants_masks = leg.params.return_kept_sets
        self.seen = 0
        self.finished = False
        self._begin_chunk()

    def take(self) -> Chunk:
        chunk = self.chunk
        self._begin_chunk()
        return chunk

    def _begin_chunk(self) -> None:
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.masks: list[KeptSet] = []
        self.chunk = Chunk([], self.logprobs, self.top_logprobs)
        self.chunk.kept_sets = self.masks

    def add_openai_logprobs(self, logprobs: dict[str, Any]) -> None:
        """From /v1/completions on a server that was asked to name tokens as `token_id:N`."""
        self.logprobs += logprobs["token_logprobs"]
        for row in logprobs["top_logprobs"] if self.top_count else ():
            # Dynamo writes each row in the chat layout.
            named = row if isinstance(row, dict) else {e["token"]: e["logprob"] for e in row}
            pairs = [(token_id_in(name), value) for name, value in named.items()]
            self.top_logprobs.append(likeliest(pairs, self.top_count or 0))

    def finish(self, reason: str | None) -> None:
        if reason == "error":
            raise EngineError(
                "The engine ended the request with the finish reason 'error'. Check its log."
            )
        self.finished |= reason is not None
        self.chunk.aborted |= reason in ("abort", "cancelled", "timeout")


class ServerConnection(Connection):
    """Sends a leg to `route`, and reads the reply or its stream of events."""

    name: str
    route: str
    other_routes: tuple[str, ...] = ()  # that `start` may choose instead
    options: ServerOptions
    is_routed = False  # whether the URL is a router's

    def __init__(self, opening: Opening) -> None:
        if opening.url is None:
            raise SettingError(f"The {self.name} backend needs the url of its server.")
        self.checkpoint = opening.checkpoint
        self.options = parse_options(ServerOptions, self.name, opening.options)
        self.http = HttpClient(self.name, opening.url, self.options)
        self.model_name = self.options.served_model_name or self.checkpoint.model
        self.description = self.http.description
        # As of the last look for a restart.
        self._anchor, self._times_refused = 0, 0
        self._boot_id: str | None = None

    @abstractmethod
    def read(self, event: Any, reading: Reading) -> None:
        """Take in one event of a stream, or a whole reply."""

    def read_done(self, reading: Reading) -> None:
        """Called at the `[DONE]` of a stream that has had no finish reason."""

    def abandon(self, payload: dict[str, Any]) -> None:
        """Called for a leg left unfinished, after its connection was dropped."""

    async def close(self) -> None:
        await self.http.close()

    async def check_health(self) -> None:
        await self.http.check_health(self.options.health_timeout)

    async def boot_id(self) -> str | None:
        """Something that differs for each run of the server's process, if it tells any."""
        return None

    async def restart(self, answered_wrongly: bool) -> Restart:
        """A connection that has held shows that there was none, unless it only reaches a proxy."""
        anchor, times_refused = await self.http.anchor(), self.http.times_refused
        # A router's connection outlives its worker, which matters once we have given that weights.
        watches_a_worker = self.is_routed and self._boot_id and not self.http.resends
        if anchor == self._anchor and not (answered_wrongly or watches_a_worker):
            return Restart.NO
        boot_id, was_down = await self.boot_id(), times_refused != self._times_refused
        if boot_id and self._boot_id:
            restart = Restart.NO if boot_id == self._boot_id else Restart.CERTAIN
        else:
            restart = Restart.CERTAIN if was_down else Restart.POSSIBLE
        self._anchor, self._times_refused = anchor, times_refused
        self._boot_id = boot_id or self._boot_id  # a worker that is down tells none
        return restart

    async def give_up_requests(self) -> None:
        self.http.time_out_all()

    async def info(self, *routes: str) -> dict[str, Any]:
        """The JSON object at the first of these routes that the server gives us one at."""
        for route in routes:
            try:
                if isinstance(reply := await self.http.json(route), dict):
                    return reply
            except EngineUnavailableError:
                raise
            except EngineError:
                pass
        return {}

    async def router_workers(self) -> list[dict[str, Any]] | None:
        """As sglang-router and vllm-router list them, or `None` if this is no router."""
        workers = (await self.info("/workers")).get("workers")
        return workers if isinstance(workers, list) else None

    async def ask_engines(self, ask: Callable[[HttpClient], Awaitable[Any]]) -> list[Any]:
        """The server's answer or, if it is a router, each of its workers'."""
        if (workers := await self.router_workers()) is None:
            return [await ask(self.http)]
        return await ask_workers(self.http.url, workers, self.options, ask)

    async def tell_engines(self, route: str, body: Any) -> bool:
        """Whether the server or, if it is a router, each of its workers took the request."""
        replies = await self.ask_engines(lambda http: http.text(route, body))
        return bool(replies) and None not in replies

    async def prepare_update(self, router_forwards: bool) -> None:
        """A router would pass each step of an update to a worker of its own choice, or to none."""
        workers = await self.router_workers() if self.is_routed else None
        if workers is not None and not (router_forwards and len(workers) == 1):
            raise RefusedError(
                f"{self.http.url} is a router, which cannot update all of its workers. Give their "
                "own URLs as a list, which Endstop pools."
            )
        # From now on, a request that is sent again could reach a restarted server unnoticed.
        self.http.resends = False

    @contextmanager
    def expecting_its_replies(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, EndstopError):
                raise
            raise self.http.errors.rubbish(
                f"gave a reply that is not what {self.name} sends ({error!r}). "
                "Is that the right backend?"
            ) from error

    async def find_model(self) -> dict[str, Any]:
        """Settle `model_name` from /v1/models, and return that model's card."""
        with self.expecting_its_replies():
            cards = {card["id"]: card for card in (await self.http.json("/v1/models"))["data"]}
        if not cards:
            raise self.http.unavailable("serves no model yet. Wait for it to load one.")
        bases = [name for name, card in cards.items() if not card.get("parent")]  # not LoRAs
        if self.model_name not in cards:
            roots = {cards[name].get("root") or name for name in bases}
            if self.options.served_model_name or len(roots) != 1:
                raise SettingError(
                    f"{self.http.url} does not serve {self.model_name!r}. Give served_model_name "
                    f"as one of: {', '.join(cards)}."
                )
            self.model_name = bases[0]
        card = cards[self.model_name]
        self.served_model = ServedModel(self.model_name, str(card.get("root") or self.model_name))
        return dict(card)

    def run(self, leg: Leg) -> AsyncGenerator[Chunk, None]:
        return self.send(self.route, self.payload(leg), leg)

    async def send(self, route: str, payload: Any, leg: Leg) -> AsyncGenerator[Chunk, None]:
        reading = Reading(leg)
        headers = dict.fromkeys(_ROUTING_HEADERS, leg.session) if leg.session else {}
        try:
            with self.expecting_its_replies():
                if not leg.streamed:
                    self.read(await self.http.json(route, payload, headers), reading)
                    reading.finished = True
                else:
                    async with self.http.reply(route, payload, headers) as content:
                        stream = EventStream(self.http, shows_done=True)
                        while True:
                            data = await content.readany()
                            for event in stream.events_in(data):
                                if event is not EventStream.DONE:
                                    self.read(event, reading)
                                elif not reading.finished:
                                    self.read_done(reading)
                            if reading.finished:
                                break
                            if not data:
                                what = "closed a stream before its end. Check its log."
                                raise self.http.unavailable(what)
                            if reading.chunk.token_ids:
                                yield reading.take()
                        await skip_the_rest(content)
        finally:
            if not reading.finished:
                self.abandon(payload)
        yield reading.chunk
