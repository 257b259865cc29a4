"""Whether another library's kernels can be used as rivals."""

import functools
import pkgutil


def why_not_loaded(library: str, advice: str, *needed: str) -> str | None:
    """Loads each `module:attribute` of `needed`, and gives the reason to skip `library` if one fails."""
    error = next(filter(None, map(load_error, needed)), None)
    return error and f"{library} does not load: {advice} ({error})"


@functools.cache  # a second import of a half-loaded library would register its operators twice
def load_error(path: str) -> str | None:
    try:
        pkgutil.resolve_name(path)
    except Exception as error:  # a build for another torch can fail in any way
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
