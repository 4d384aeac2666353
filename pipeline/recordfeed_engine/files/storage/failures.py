"""Turns obstore's failures into our errors. Theirs name the endpoint, so only the log has them.

Most are a GenericError whatever their cause, which only their text tells.
"""

import re

from recordfeed_engine.core.errors import (
    DataLoss,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
    quoted,
)

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([\w.]{1,80})</Code>")
_BAD_KEY = re.compile(r'Path "(.*?)"(?: contained empty path segment|: Encountered)', re.DOTALL)
_MACHINE_IDENTITY = re.compile(r"//[^/]+/(latest|computeMetadata)/|api-version=\S+&resource=")
_PROVIDER = re.compile(r"External \w+ credential provider: (.*)", re.DOTALL)
_WRONG_REGION = re.compile(r"incorrectly configured region|the region '.*' is wrong")
_CREDENTIAL_CODES = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # S3's, with 400
_NO_RANGES = "the store does not serve ranges of it; store it without a Content-Encoding"
_LASTING_FAULTS = {
    "non UTF-8 characters": "its metadata is not all ASCII; remove or rewrite that metadata",
    "Content-Length Header missing": _NO_RANGES,
    "non-partial response": _NO_RANGES,
    "InvalidCertificate": "the store's certificate is not trusted; see SSL_CERT_FILE",
    "Error getting token response body": "the token cannot be read; install google-auth",
}


class BadKey(InvalidArgument):
    """obstore refuses a whole listing for one such key."""


def summary(failure: Exception) -> str:
    """Without the dump that follows, or a query string, which may hold a signature."""
    return " ".join(re.sub(r"\?\S+=\S+", "", _text(failure)).split())


def replaced(path: str) -> Error:
    return DataLoss(f"{quoted(path)} was replaced or deleted after it was listed", file=path)


def credential_trouble(failure: Exception) -> str | None:
    """Why no credentials could be had, if that is what went wrong."""
    if provider := _PROVIDER.search(summary(failure)):
        return f"the login cannot be used ({provider[1]})"
    status = _status(failure)
    is_busy = status != 0 and _is_outage(status)
    if _MACHINE_IDENTITY.search(_text(failure)) and not is_busy:
        return "none are set, and this machine has no cloud identity"
    return None


def explained(failure: Exception, path: str, prefix: str) -> Error:
    """`prefix` is ROOT's part of every key."""
    name, file = (quoted(path), path) if path else ("ROOT", None)
    text, status = _text(failure), _status(failure)
    code = found[1] if (found := _CODE.search(text)) else ""
    answer = f"{status} {code}".strip()
    if bad := _BAD_KEY.search(text):
        key = bad[1].removeprefix(f"{prefix}/") if prefix else bad[1]
        message = (
            f"cannot list {name}: the key {quoted(key)} holds `//`, a `.` or `..` between slashes, "
            "or a control character; rename it, or use a pattern that does not list its folder"
        )
        return BadKey(message, file=file, key=key)
    if _WRONG_REGION.search(text):
        return InvalidArgument("the bucket is in another region; set the server's AWS_REGION")
    if status in (412, 416):
        return replaced(path)
    if status in (401, 403) or code in _CREDENTIAL_CODES:
        message = f"the object store refuses to let the server's credentials read {name} ({answer})"
        return PermissionDenied(message, file=file)
    if status == 404:
        return NotFound("the bucket of ROOT does not exist")
    if not _is_outage(status):
        return InvalidArgument(f"cannot read {name}: the object store says {answer}", file=file)
    for symptom, cause in _LASTING_FAULTS.items():
        if symptom in str(failure):
            return InvalidArgument(f"cannot read {name}: {cause}", file=file)
    return Unavailable(f"cannot read {name}: the object store is failing", file=file)


def _text(failure: Exception) -> str:
    return str(failure).partition("Debug source:")[0]


def _status(failure: Exception) -> int:
    """0 if there was no answer."""
    return int(found[1]) if (found := _STATUS.search(_text(failure))) else 0


def _is_outage(status: int) -> bool:
    return status in (0, 408, 429) or status >= 500
