"""The client's HTTP, against servers that send exact bytes."""

import asyncio
import itertools
import random
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme

from endstop import LLM, EngineError, EngineUnavailableError, SettingError
from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.http_options import HttpOptions

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b'Content-Length: 8\r\n\r\n{"a": 1}'
CHUNKED = OK + b'Transfer-Encoding: chunked\r\n\r\n3;x=y\r\n{"a\r\n5\r\n": 1}\r\n0\r\nT: 1\r\n\r\n'


@asynccontextmanager
async def answering(pieces, closes=False, tls=None, path="", **options):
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
        client = HttpClient("engine", url + path, HttpOptions(timeout=5, **options))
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
        (
            SIZED + b"HTTP/1.1 408 Timeout\r\nConnection: close\r\nContent-Length: 1\r\n\r\n!",
            False,
            2,
        ),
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


def test_a_ca_bundle_and_a_client_certificate(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode, ours = ssl.CERT_REQUIRED, authority.issue_cert("client")
    pems = {"ca": authority.cert_pem, "cert": ours.cert_chain_pems[0], "key": ours.private_key_pem}
    for name, pem in (pems | {"both": ours.private_key_and_cert_chain_pem}).items():
        pem.write_to_path(tmp_path / name)
    trusting = {"tls": tls, "ca_bundle": tmp_path / "ca"}
    with pytest.raises(EngineUnavailableError):
        get_twice([SIZED], **trusting)
    for files in ({"client_cert": "both"}, {"client_cert": "cert", "client_key": "key"}):
        paths = {option: str(tmp_path / name) for option, name in files.items()}
        assert get_twice([SIZED], **trusting, **paths)[0] == [{"a": 1}] * 2


def test_headers_are_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("ENDSTOP_API_KEY", "unused")
    headers = {"X-Team": "blue-secret", "Authorization": "Basic abc"}
    _, [[head, _]] = get_twice([SIZED], headers=headers)
    assert b"x-team: blue-secret\r\n" in head.lower()
    assert (head.lower().count(b"authorization"), b"Basic abc" in head) == (1, True)
    with pytest.raises(EngineError, match=r"403: no \[x-team\]$"):
        get_twice([b"HTTP/1.1 403 No\r\nContent-Length: 14\r\n\r\nno blue-secret"], headers=headers)


@pytest.mark.parametrize(
    ("option", "no_proxy", "is_proxied"),
    [
        (None, "", False),
        ("proxy", "", True),
        ("trust_env", "", True),
        ("trust_env", "127.0.0.1", False),
    ],
)
def test_a_proxy_is_used_only_when_asked_for(monkeypatch, option, no_proxy, is_proxied):
    async def main():
        async with answering([SIZED]) as (proxy, seen):
            address = proxy.url.replace("//", "//me:secret@")
            monkeypatch.setenv("http_proxy", address)
            monkeypatch.setenv("no_proxy", no_proxy)
            options = {"proxy": {"proxy": address}, "trust_env": {"trust_env": True}}.get(
                option, {}
            )
            async with answering([SIZED], **options) as (client, direct):
                assert await client.json("/x") == {"a": 1}
                return client.url, seen, direct

    url, seen, direct = asyncio.run(main())
    assert (len(seen), len(direct)) == (is_proxied, not is_proxied)
    for [head] in seen:
        assert head.startswith(f"GET {url}/x ".encode())
        assert b"Proxy-Authorization: Basic" in head


def test_a_proxy_that_refuses_a_tunnel_sees_no_key_and_shows_no_password():
    async def main():
        async with answering([b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n"]) as (proxy, seen):
            options = HttpOptions(proxy=proxy.url.replace("//", "//me:secret@"), api_key="sesame")
            with pytest.raises(EngineUnavailableError, match="proxy answered 407") as caught:
                await HttpClient("engine", proxy.url.replace("http", "https"), options).json("/x")
            return str(caught.value), seen[0][0]

    message, head = asyncio.run(main())
    assert ("secret" in message, head[:7], b"sesame" in head) == (False, b"CONNECT", False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proxy": "socks5://me:secret@127.0.0.1:1"}, "proxy should look like http://host:port"),
        ({"headers": {"X-A": "secret\r\nX-B: 1"}}, "header 'x-a'"),
        ({"headers": {"X A": "secret"}}, "header 'x a'"),
        ({"headers": "X-A: secret"}, "headers should be"),
        ({"ca_bundle": "missing.pem"}, "Cannot read ca_bundle"),
        ({"client_cert": __file__}, "Cannot read client_cert"),
        ({"client_key": __file__}, "goes with client_cert"),
    ],
)
def test_bad_options_name_themselves_and_no_secret(probe_checkpoint, options, message):
    with pytest.raises(SettingError, match=message) as caught:
        LLM(probe_checkpoint, "vllm", "127.0.0.1:1", **options)
    assert "secret" not in str(caught.value)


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
