"""The command line, and all printing. A command imports what it needs, so a mistake is reported at once."""

import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from runner.core.errors import UsageError

WITH_OWN_FLAGS = ("report", "compare", "resume", "gate", "capture")


class _Messages(logging.Handler):
    """Prints what the packages beneath have to say."""

    def emit(self, record: logging.LogRecord) -> None:
        say("warning: " * (record.levelno >= logging.WARNING) + self.format(record))


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("runner")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO)
    name = words.pop(0) if words and words[0] in WITH_OWN_FLAGS else "configured"
    try:
        return int(importlib.import_module(f"runner.cli.{name}").main(words))
    except UsageError as error:
        say(f"error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        say("Interrupted.")
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def say(message: str) -> None:
    print(message, file=sys.stderr)
