"""Where the servers are, and how to address them."""

import base64
import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from recordfeed._errors import Error

DEFAULT_URL = "http://127.0.0.1:8000"


class Server(NamedTuple):
    url: str  # with no password in it, so it may be shown
    headers: dict[str, str]


class Servers:
    """Plain data, so that it can be sent to a loader's worker processes."""

    def __init__(
        self,
        urls: str | Sequence[str],
        token: str | None,
        retry_seconds: float,
        timeout: float,
        ca_file: str | None,
    ) -> None:
        token = (os.environ.get("RECORDFEED_TOKEN", "") if token is None else token).strip()
        if not token.isprintable():
            raise Error("the token holds a control character", "invalid_argument")
        given = urls if isinstance(urls, str) else " ".join(urls)
        try:
            # As a variable or a command's output has them, several may share one string.
            self.replicas = [_server(url, token) for url in given.replace(",", " ").split()]
        except ValueError:
            self.replicas = []
        if not self.replicas:
            shown = re.sub(r"(://|^(?!.*://)).*@", r"\1***@", given, flags=re.DOTALL)
            hint = "; percent-encode a user and password" if "@" in given else ""
            message = f"give one or more http or https URLs, not {shown!r}{hint}"
            raise Error(message, "invalid_argument")
        self.retry_seconds = retry_seconds
        self.timeout = timeout
        self.ca_file = ca_file
        self.reached = False


def _server(text: str, token: str) -> Server:
    url = urlsplit(text if "://" in text else f"http://{text}")
    login, _, address = url.netloc.rpartition("@")
    is_split_password = "@" in url.query + url.fragment or ("@" in url.path and not login)
    if (
        url.scheme not in ("http", "https")
        or not url.hostname
        or url.port == 0
        or is_split_password
    ):
        raise ValueError
    headers = {}
    if token:  # a request has room for only one of the two
        headers["Authorization"] = f"Bearer {token}"
    elif login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    return Server(f"{url.scheme}://{address}{url.path.rstrip('/')}", headers)
