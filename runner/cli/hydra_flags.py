"""Has Hydra answer the flags with which it prints something and runs no job."""

from hydra._internal.utils import get_args_parser

from runner.config import command
from runner.config.catalog import Catalog
from runner.config.compose import CONFIG_NAME, Composer
from runner.core.errors import UsageError


def main(flags: list[str], words: list[str], catalog: Catalog) -> int:
    parser, composer = get_args_parser(), Composer(catalog)
    given, hydra = parser.parse_args(flags), composer.hydra
    if given.hydra_help:
        hydra.hydra_help(CONFIG_NAME, parser, given)
    elif given.shell_completion:
        try:
            hydra.shell_completion(CONFIG_NAME, words)
        except ValueError as error:
            raise UsageError(f"--shell-completion: {' '.join(str(error).split())}") from None
    elif bool(given.cfg) == bool(given.info):
        raise UsageError("give either --cfg, which --resolve and --package go with, or --info")
    else:
        for part in command.parse(words, catalog).parts:
            for job in part.jobs():
                composer.job(job)  # for its short error messages
                overrides = [*job, *part.shown_shape_overrides()]
                if given.cfg:
                    hydra.show_cfg(CONFIG_NAME, overrides, given.cfg, given.package, given.resolve)
                else:
                    hydra.show_info(given.info, CONFIG_NAME, overrides)
    return 0
