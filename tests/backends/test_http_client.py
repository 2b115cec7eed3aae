"""The client's HTTP, against servers that send exact bytes."""

import asyncio
import itertools
import random
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme

from endstop import EngineError, EngineUnavailableError, SettingError
from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b'Content-Length: 8\r\n\r\n{"a": 1}'
CHUNKED = OK + b'Transfer-Encoding: chunked\r\n\r\n3;x=y\r\n{"a\r\n5\r\n": 1}\r\n0\r\nT: 1\r\n\r\n'


@asynccontextmanager
async def answering(pieces, closes=False, tls=None, path=""):
    """Yields a client, and the request heads that came on each connection."""
    connections = []

    async def handle(reader, writer):
        connections.append(heads := [])
        with suppress(asyncio.IncompleteReadError, OSError):
            while not (closes and heads):
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in pieces:
                    writer.write(piece)
                    await asyncio.sleep(0.001)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as server:
        url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        client = HttpClient("engine", url + path, HttpOptions(timeout=5))
        try:
            yield client, connections
        finally:
            await client.close()


def get_twice(pieces, **options):
    async def main():
        async with answering(pieces, **options) as (client, connections):
            first = await client.json("/x")
            await asyncio.sleep(0.02)
            return [first, await client.json("/x")], connections

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("reply", "closes", "connection_count"),
    [
        (SIZED, False, 1),
        (CHUNKED, False, 1),
        (b"HTTP/1.1 103 Early Hints\r\nContent-Length: 0\r\n\r\n" + CHUNKED, False, 1),
        (SIZED, True, 2),
        (SIZED.replace(OK, OK + b"Connection: close\r\n"), False, 2),
        (b'HTTP/1.0 200 OK\r\n\r\n{"a": 1}', True, 2),
        (SIZED + b"HTTP/1.1 408 Timeout\r\nContent-Length: 1\r\n\r\n!", False, 2),
    ],
    ids=["sized", "chunked", "interim", "hung up", "told to close", "unframed", "unasked reply"],
)
def test_each_framing_however_it_is_split(reply, closes, connection_count):
    randomness = random.Random(0)
    for count in (0, 3, 8):
        cuts = [0, *sorted(randomness.sample(range(1, len(reply)), count)), len(reply)]
        pieces = [reply[start:end] for start, end in itertools.pairwise(cuts)]
        replies, connections = get_twice(pieces, closes=closes)
        assert (replies, len(connections)) == ([{"a": 1}] * 2, connection_count)


def test_a_pooled_connection_that_closes_as_it_is_used_costs_nothing():
    async def main():
        async with answering([CHUNKED, *[b""] * 50], closes=True) as (client, connections):
            return [await client.json("/x") for _ in range(3)], len(connections)

    assert asyncio.run(main()) == ([{"a": 1}] * 3, 3)


@pytest.mark.parametrize("reply", [SIZED, CHUNKED])
def test_a_reply_cut_anywhere_is_an_error(reply):
    for cut in range(len(reply)):
        with pytest.raises(EngineUnavailableError, match="cannot be reached"):
            get_twice([reply[:cut]], closes=True)


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        (b"SSH-2.0-OpenSSH\r\n", EngineUnavailableError, "not HTTP"),
        (b"HTTP/1.1 302 Found\r\nLocation: /y\r\nContent-Length: 0\r\n\r\n", EngineError, "302"),
    ],
)
def test_other_replies_are_typed_errors(reply, kind, message):
    with pytest.raises(kind, match=message):
        get_twice([reply])


def test_retry_after_is_read():
    with pytest.raises(EngineUnavailableError) as caught:
        get_twice([b"HTTP/1.1 429 Busy\r\nRETRY-AFTER: 7\r\nContent-Length: 0\r\n\r\n"])
    assert caught.value.retry_after == 7


def test_a_path_before_the_route_is_kept_and_cannot_add_a_header():
    _, [[head, _]] = get_twice([SIZED], path="/my model\r\nX: y/v1/")
    assert head.startswith(b"GET /my%20modelX:%20y/x HTTP/1.1\r\nHost: 127.0.0.1:")


def test_tls_needs_a_trusted_certificate(monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with pytest.raises(EngineUnavailableError, match="certificate verify failed"):
        get_twice([CHUNKED], tls=tls)
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        replies, connections = get_twice([CHUNKED], tls=tls)
    assert (replies, len(connections)) == ([{"a": 1}] * 2, 1)


def test_a_slow_stream_that_is_never_silent_for_long_does_not_time_out():
    async def main():
        async with answering([OK + b"\r\n", *[b"data: {}\r\n\r\n"] * 600], True) as (other, _):
            client = HttpClient("engine", other.url, HttpOptions(timeout=0.4))
            return [event async for events in client.events("/x", None) for event in events]

    assert asyncio.run(main()) == [{}] * 600


@pytest.mark.parametrize(
    ("url", "plain"),
    [
        ("localhost:8000/v1", "http://localhost:8000"),
        ("HTTPS://Example.com/a/", "https://example.com/a"),
        ("http://[::1]:81", "http://[::1]:81"),
        ("http://bücher.example", "http://xn--bcher-kva.example"),
    ],
)
def test_ways_to_write_a_url(url, plain):
    assert HttpClient("engine", url, HttpOptions()).url == plain


@pytest.mark.parametrize("url", ["", "http://", "http://a:port", "http://a:99999", "http://a b"])
def test_malformed_urls(url):
    with pytest.raises(SettingError, match="http://host:port"):
        HttpClient("engine", url, HttpOptions())
