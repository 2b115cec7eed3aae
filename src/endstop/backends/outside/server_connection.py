"""What every path over HTTP shares."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from pydantic import PositiveFloat

from endstop.backends.options import parse_options
from endstop.backends.outside.connection import CommonOptions, Connection, likeliest
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions
from endstop.backends.protocol import Opening
from endstop.contract.completion import TopLogprobs
from endstop.contract.errors import EngineError, EngineUnavailableError, SettingError
from endstop.contract.sample import Chunk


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
        self.top_count = leg.params.logprobs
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
        self.chunk = Chunk([], self.logprobs, self.top_logprobs)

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

    def __init__(self, opening: Opening) -> None:
        if opening.url is None:
            raise SettingError(f"The {self.name} backend needs the url of its server.")
        self.checkpoint = opening.checkpoint
        self.options = parse_options(ServerOptions, self.name, opening.options)
        self.http = HttpClient(self.name, opening.url, self.options)
        self.model_name = self.options.served_model_name or self.checkpoint.model

    @abstractmethod
    def read(self, event: Any, reading: Reading) -> None:
        """Take in one event of a stream, or a whole reply."""

    def abandon(self, payload: dict[str, Any]) -> None:
        """Called for a leg left unfinished, after its connection was dropped."""

    async def close(self) -> None:
        await self.http.close()

    async def check_health(self) -> None:
        await self.http.check_health(self.options.health_timeout)

    async def find_model(self) -> dict[str, Any]:
        """Settle `model_name` from /v1/models, and return that model's card."""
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
        return dict(cards[self.model_name])

    async def tokenize_by_route(self, text: str) -> list[int]:
        body = {"model": self.model_name, "prompt": text, "add_special_tokens": False}
        return list((await self.http.json("/tokenize", body))["tokens"])

    async def run(self, leg: Leg) -> AsyncGenerator[Chunk, None]:
        payload, reading = self.payload(leg), Reading(leg)
        try:
            if not leg.streamed:
                self.read(await self.http.json(self.route, payload), reading)
                reading.finished = True
            else:
                async with aclosing(self.http.events(self.route, payload)) as reads:
                    async for events in reads:
                        for event in events:
                            self.read(event, reading)
                        if reading.finished:
                            break
                        if reading.chunk.token_ids:
                            yield reading.take()
                    if not reading.finished:
                        raise self.http.unavailable(
                            "closed a stream before its end. Check its log."
                        )
                    with suppress(EngineUnavailableError):
                        async for _ in reads:  # a reply read to its end frees its connection
                            pass
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            raise EngineError(
                f"The reply from {self.http.url} is not what {self.name} sends ({error!r}). "
                "Is that the right backend?"
            ) from error
        finally:
            if not reading.finished:
                self.abandon(payload)
        yield reading.chunk
