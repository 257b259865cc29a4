"""The commands that read YAML: a sweep, `tune`, `list`, `doctor`, and Hydra's own flags."""

from runner.cli import WITH_OWN_FLAGS, check, listing, say
from runner.cli.parser import Parser
from runner.config.catalog import Catalog
from runner.core.errors import UsageError, suggest

USAGE = """\
usage: python -m runner op=NAME [KEY=VALUE,...] [--config-dir DIR]
       python -m runner check PROBLEM CANDIDATE... [KEY=VALUE,...] [--format json]
       python -m runner tune op=NAME [impl=NAME] [budget=100] [KEY=VALUE,...] [--config-dir DIR]
       python -m runner gate REVISION op=NAME [KEY=VALUE,...] [--config-dir DIR]
       python -m runner capture MODULE.step --out DIR [--modules CLASS,...]
       python -m runner sweep=NAME | list [OP] | doctor | report RUN... | compare OLD NEW | resume RUN

`list` names the ops, and `--help` the keys."""
# Flags with which Hydra prints something and runs no job.
_HYDRA_SWITCHES = (("--hydra-help",), ("--version",), ("--resolve",), ("--shell-completion", "-sc"))
_HYDRA_OPTIONS = (("--cfg", "-c"), ("--package", "-p"), ("--info", "-i"))


def main(argv: list[str]) -> int:
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--format", choices=["table", "json"], default="table")
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    parser.add_argument("--multirun", "-m", "--run", "-r", action="store_true")  # every command is a multirun
    for names in _HYDRA_SWITCHES:
        parser.add_argument(*names, action="append_const", dest="switches", const=names[0], default=[])
    for names in _HYDRA_OPTIONS:
        parser.add_argument(*names, **({"nargs": "?", "const": "all"} if "-i" in names else {}))  # type: ignore[arg-type]
    arguments = parser.read(argv)
    words, flags = arguments.words, arguments.switches
    flags += [f"{name}={value}" for name, _ in _HYDRA_OPTIONS if (value := getattr(arguments, name[2:]))]
    if not (words or flags or arguments.help):
        say(USAGE)
        return 2

    catalog = Catalog(arguments.config_dir)
    if words[:1] == ["check"] and not arguments.help:
        words, catalog = check.as_sweep(words[1:], arguments.config_dir)
    if arguments.help:
        print(listing.help_text(catalog))
        return 0
    if words[:1] == ["list"] and not flags:
        return listing.main(words[1:], catalog)
    if words[:1] == ["doctor"] and not flags:
        from runner.cli import doctor

        return doctor.main(words[1:], catalog)
    if words and words[0] in WITH_OWN_FLAGS:
        raise UsageError(f"{words[0]} must come first{', and needs no --config-dir' * (words[0] != 'gate')}")
    if words and "=" not in words[0] and not words[0].startswith("~") and words[0] != "tune":
        valid = [
            "check",
            "tune",
            "list",
            "doctor",
            *WITH_OWN_FLAGS,
            *(f"op={op}" for op in catalog.options("op")),
        ]
        raise UsageError(f"unknown command '{words[0]}'{suggest(words[0], valid)}")
    if flags:
        from runner.cli import hydra_flags

        return hydra_flags.main(flags, [word for word in words if word != "tune"], catalog)

    from runner.cli import sweep

    return sweep.main(words, catalog, argv, arguments.format == "json")
