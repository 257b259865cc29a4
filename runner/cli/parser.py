"""Reads a command's flags, with a mistake as one line."""

import argparse
from typing import NoReturn

from runner.core.errors import UsageError, unknown


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def read(self, argv: list[str]) -> argparse.Namespace:
        """Flags may stand anywhere."""
        arguments, rest = self.parse_known_intermixed_args(argv)
        for word in rest:
            if word.startswith("-"):
                raise unknown("flag", word, self._option_string_actions)
            self.error(f"unexpected argument '{word}'")
        return arguments
