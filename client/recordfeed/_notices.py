"""What the user is told along the way: warnings, and how far an index has come."""

import logging
import os
import sys
import warnings

from recordfeed._errors import Warning

_PACKAGE = os.path.dirname(__file__) + os.sep
_log = logging.getLogger("recordfeed")


def warn_once(warning: Warning, warned: set[str]) -> None:
    """The server repeats its warnings in each response. They point at the user's own line."""
    if str(warning) in warned:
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
        self._logged_tenth: int | None = None

    def show(self, fraction: float | None) -> None:
        """None ends the line."""
        if fraction is None:
            if self._is_open:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_open, self._logged_tenth = False, None
            return
        text = f"the server is building an index: {fraction:.0%}"
        if sys.stderr and sys.stderr.isatty():
            self._is_open = True
            print(f"\rrecordfeed: {text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif (tenth := int(10 * fraction)) != self._logged_tenth:
            self._logged_tenth = tenth
            _log.warning(text)  # the least level that Python shows unasked
