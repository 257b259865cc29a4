"""`--help` and `list`: the keys, the ops and sweeps, or what one op offers."""

from collections.abc import Iterable

from runner.config import shapes
from runner.config.catalog import GROUPS, Catalog
from runner.core.errors import UsageError

_HELP = """\
opsweep checks and times kernels that YAML describes.

  python -m runner op=NAME dtype=half -m       commas sweep: dtype=half,float
  python -m runner sweep=smoke                 a named sweep
  python -m runner --config-dir DIR op=NAME    your own YAML and modules
  python -m runner check PROBLEM CANDIDATE...  KernelBench or SOL-ExecBench files; --format json
  python -m runner tune op=NAME impl=NAME      search its params; budget=100 tries, or a time like 2m
  python -m runner capture MOD.step --out DIR  rank a model's operators, and write ops for them
  python -m runner list [OP]                   the ops, or one op's variants, impls and shapes
  python -m runner doctor                      the devices and peers that are here, and what is missing
  python -m runner report RUN...               stored runs as a table and a page; `report --help` has more
  python -m runner gate REVISION op=NAME       is the working tree slower than REVISION?
  python -m runner compare OLD NEW             is anything slower?
  python -m runner resume RUN                  measure what an interrupted run lacks

keys:
  op, shape, dtype, device, timing, sweep      files of the groups below; shape=all takes every file
  variant, impl                                the op's own names
  shape.FIELD, timing.FIELD                    replace one field
  threads, seed, repeats, out                  CPU threads; the inputs' seed; fresh workers; the folder
  only_on=DEVICE                               keep a sweep's parts for that device
  profile=true                                 each impl's top kernels, and a Chrome trace
  hydra/launcher=submitit_slurm                spread the jobs over Slurm
  dump_code=true, manual_code=DIR              write each CUDA kernel's PTX; run the edited PTX in DIR

{groups}

--cfg job shows the composed config, and --hydra-help lists Hydra's flags."""


def main(words: list[str], catalog: Catalog) -> int:
    if words[1:]:
        raise UsageError("list takes at most one op")
    print(_one_op(words[0].removeprefix("op="), catalog) if words else _everything(catalog))
    return 0


def help_text(catalog: Catalog) -> str:
    """Hydra's own listing of the groups takes a second."""
    groups = [group for group in GROUPS if group != "shape"] + [
        f"shape/{op}" for op in catalog.subgroups("shape")
    ]
    return _HELP.format(
        groups=_block("groups", {group: ", ".join(catalog.options(group)) for group in groups})
    )


def _everything(catalog: Catalog) -> str:
    """A broken file is shown as such, and hides no other."""

    def description(group: str, name: str) -> str:
        try:
            return str(catalog.read(group, name).get("description", ""))
        except UsageError as error:
            return f"(broken) {error}"

    blocks = [
        _block(group, {n: description(group, n) for n in catalog.options(group)}) for group in ("op", "sweep")
    ]
    others = {group: ", ".join(catalog.options(group)) for group in ("dtype", "device", "timing")}
    return "\n\n".join(
        [*blocks, _block("other groups", others), "`list OP` shows an op's variants, impls and shapes."]
    )


def _one_op(typed: str, catalog: Catalog) -> str:
    from runner.config.compose import Composer  # the rest does without Hydra

    name = catalog.resolve("op", typed)
    op = Composer(catalog).op(name)
    variants = {
        _optional(variant.name, variant.default): ", ".join(
            dict.fromkeys(_optional(impl.name, impl.name in variant.by_default) for impl in variant.impls)
        )
        for variant in op.variants
    }
    files = catalog.options(f"shape/{name}")
    sizes = {shape: _summary(catalog.read(f"shape/{name}", shape)) for shape in files}
    head = f"{name}{': ' if op.description else ''}{op.description}\ndtypes: {', '.join(op.dtypes)}"
    return "\n\n".join(
        [
            head,
            _block("variants and their impls (in brackets: only when named)", variants),
            _block("shapes", sizes),
        ]
    )


def _optional(name: str, by_default: bool) -> str:
    return name if by_default else f"({name})"


def _summary(config: shapes.Shape) -> str:
    cases = [fields for fields, _ in shapes.expand(config, {})]
    values = {
        name: dict.fromkeys(str(case[name]) for case in cases if name in case)
        for name in shapes.written_fields(config)
    }
    return " ".join(
        [
            *(f"{name}={_some(seen)}" for name, seen in values.items()),
            f"({len(cases)} cases)" * (len(cases) > 1),
        ]
    ).strip()


def _some(values: Iterable[str]) -> str:
    listed = list(values)
    return ",".join(listed if len(listed) <= 4 else [*listed[:2], "...", listed[-1]])


def _block(title: str, entries: dict[str, str]) -> str:
    width = max(map(len, entries), default=0)
    return "\n".join([f"{title}:", *(f"  {name:{width}}  {text}".rstrip() for name, text in entries.items())])
