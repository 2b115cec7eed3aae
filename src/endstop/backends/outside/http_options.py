"""The options of an HTTP connection, checked and turned into what aiohttp takes."""

import os
import re
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

from pydantic import BaseModel, PositiveFloat, SecretStr
from yarl import URL

from endstop.contract.errors import SettingError


class Timeout(BaseModel):
    """The seconds for which an engine may be paused, or a server silent."""

    timeout: PositiveFloat = 3600  # a reply that is not streamed is silent to its end


class HttpOptions(Timeout):
    """How to reach a server; docs/backends.md explains each option."""

    api_key: SecretStr | None = None
    headers: dict[str, SecretStr] = {}
    proxy: SecretStr | None = None  # it may hold a password
    trust_env: bool = False
    ca_bundle: Path | None = None
    client_cert: Path | None = None
    client_key: Path | None = None

    def request_headers(self) -> dict[str, str]:
        """By lower-case name. The user's own `Authorization` replaces the API key."""
        key = self.api_key.get_secret_value() if self.api_key else os.getenv("ENDSTOP_API_KEY", "")
        headers = {"authorization": f"Bearer {key.strip()}"} if key.strip() else {}
        headers |= {name.lower(): value.get_secret_value() for name, value in self.headers.items()}
        for name, value in headers.items():
            if not (re.fullmatch(r"[a-z0-9_.-]+", name) and re.fullmatch("[ -~]*", value)):
                raise SettingError(
                    f"The header {name!r} should be printable ASCII, with no space in its name."
                )
        return headers

    def proxy_for(self, url: URL) -> URL | None:
        proxy = self.proxy.get_secret_value() if self.proxy else None
        if proxy is None and self.trust_env and not proxy_bypass(url.host_port_subcomponent or ""):
            proxy = getproxies().get(url.scheme)
        return parse_url("proxy", proxy) if proxy else None

    def tls_context(self, url: URL) -> ssl.SSLContext | bool:
        if url.scheme == "http" and not (self.ca_bundle or self.client_cert or self.client_key):
            return True  # aiohttp's default, since reading the system's authorities is slow
        if self.client_key and not self.client_cert:
            raise SettingError("client_key goes with client_cert. Give both.")
        option = f"ca_bundle {self.ca_bundle}"
        try:
            context = ssl.create_default_context(cafile=_expanded(self.ca_bundle))
            if certificate := _expanded(self.client_cert):
                option = f"client_cert {certificate} with an unencrypted key"
                # With no password given, OpenSSL would prompt for one.
                context.load_cert_chain(certificate, _expanded(self.client_key), password="")
        except OSError as error:
            raise SettingError(f"Cannot read {option}: {error}. Give a PEM file.") from None
        return context


def parse_url(option: str, text: str) -> URL:
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if re.fullmatch(r"[\w.:%-]+", url.raw_host or "") and url.scheme in ("http", "https"):
            return url
    raise SettingError(f"{option} should look like http://host:port.")


def _expanded(path: Path | None) -> Path | None:
    return path and path.expanduser()
