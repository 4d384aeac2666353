"""The error that a response stands for, whether it is the server's or a proxy's own page."""

import json
import re
from contextlib import suppress

from recordfeed._core.steps import Head
from recordfeed._errors import Error

_LOGIN = "it takes a token or else user:password@ in the URL, and a token replaces those"
_PROXY_ANSWERS = {
    401: ("unauthenticated", _LOGIN),
    403: ("permission_denied", ""),
    404: ("not_found", "is this a recordfeed server's URL?"),
    407: ("unauthenticated", ""),
    408: ("unavailable", ""),
    413: ("too_large", "raise the proxy's limit on a request's body"),
    414: ("too_large", ""),
    429: ("unavailable", ""),
    431: ("too_large", ""),
}


def error_of(url: str, head: Head, body: bytes) -> Error:
    with suppress(ValueError, KeyError, TypeError):
        error = json.loads(body)["error"]
        if re.fullmatch("[a-z_]+", error["code"]):  # gateways have JSON errors too
            return Error.from_json(error)
    if head.status >= 500:
        code, hint = "unavailable", ""
    elif head.status < 400:
        target = re.sub(r"//[^/]*@|\?.*", _without_secret, head.headers.get("location", ""))
        code, hint = "invalid_argument", f"a redirect to {target!r} is not followed; give that URL"
    else:
        code, hint = _PROXY_ANSWERS.get(head.status, ("invalid_argument", ""))
    answer = f"{url} answered {head.status} {head.reason}".rstrip()
    return Error(f"{answer}: {hint}" if hint else answer, code, {"status": head.status})


def _without_secret(found: re.Match[str]) -> str:
    return "//" if found[0].startswith("//") else ""
