"""Mistakes that the user can mend. They end the command with one message and exit status 2."""

import difflib
from collections.abc import Iterable

MOST_NAMES_LISTED = 24


class UsageError(ValueError):
    """A mistake in the command, the YAML, the arguments of a Python call or the surroundings."""


def unknown(kind: str, name: object, valid: Iterable[str], where: str = "") -> UsageError:
    """The error for a name that is not one of `valid`."""
    return UsageError(f"{where + ': ' if where else ''}unknown {kind} '{name}'{suggest(name, valid)}")


def suggest(name: object, valid: Iterable[str]) -> str:
    """The end of a message about `name`: the nearest valid name, or else all of them."""
    names = {candidate.lower(): candidate for candidate in valid}
    if nearest := difflib.get_close_matches(str(name).lower(), names, n=1):
        return f"; did you mean '{names[nearest[0]]}'?"
    return f"; choose from {', '.join(names.values())}" if 0 < len(names) <= MOST_NAMES_LISTED else ""


def describe(error: BaseException) -> str:
    """An exception as one line."""
    text = " ".join(str(error).split())
    text = text if len(text) <= 400 else text[:400] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
