"""One line for each event, on standard error."""

import logging
import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Keep a user's name or value from starting a line of its own, or steering a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record).replace("\n  Fix:", ". Fix:"))


class _CurrentStandardError(logging.Handler):
    """Looks the stream up each time, because progress bars replace it while they are shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except OSError:
            return  # a closed pipe or a full disk under the log must not stop capture


def log_to_standard_error() -> None:
    handler = _CurrentStandardError()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("yb_extract")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
