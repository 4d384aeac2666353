"""What the user is told along the way: warnings, and what the server is busy with."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from recordfeed._errors import Warning

_PACKAGE = os.path.dirname(__file__) + os.sep
_log = logging.getLogger("recordfeed")


def allowed_codes(options: Mapping[str, Any]) -> set[str]:
    """Return the first entries of a stream's `warned`: what it allows gives no warning."""
    return set(re.findall(r"\w+", str(options.get("allow") or "")))


def warn_once(warning: Warning, warned: set[str]) -> None:
    """The server repeats its warnings in each response. They point at the user's own line."""
    if str(warning) in warned or warning.code in warned:
        return
    warned.add(str(warning))
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


class ProgressLine:
    """One line that is rewritten on a terminal; elsewhere, a log entry for each tenth."""

    def __init__(self) -> None:
        self._is_open = False
        self._logged: tuple[str, int] | None = None  # the activity, and its tenth

    def show(self, activity: str | None, fraction: float | None = None) -> None:
        """No activity ends the line."""
        if activity is None:
            if self._is_open:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_open, self._logged = False, None
            return
        text = f"the server is {activity}" + ("" if fraction is None else f": {fraction:.0%}")
        if sys.stderr and sys.stderr.isatty():
            self._is_open = True
            print(f"\rrecordfeed: {text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif (stage := (activity, int(10 * (fraction or 0)))) != self._logged:
            self._logged = stage
            _log.warning(text)  # the least level that Python shows unasked
