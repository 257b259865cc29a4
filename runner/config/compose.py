"""Hydra, set up to compose from a catalog."""

import json
from collections.abc import Sequence

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.config import ops, secrets
from runner.config.catalog import FILE, Catalog
from runner.config.command import quoted
from runner.config.schema import Config, Job
from runner.config.source import CatalogSource
from runner.core.errors import UsageError
from runner.system import cpu

CONFIG_NAME = "config"


class Composer:
    """`hydra.main` and `hydra.initialize` would read `sys.argv`, and keep one search path for the process."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        version.setbase("1.3")
        Plugins.instance().register(CatalogSource)
        ConfigStore.instance().store(name="schema", node=Job)
        search_path = create_config_search_path(None)
        path = json.dumps([list(map(str, catalog.folders)), catalog.problems])
        search_path.prepend("opsweep", f"{CatalogSource.scheme()}://{path}", SearchPathQuery("schema"))
        self.hydra = Hydra("opsweep", ConfigLoaderImpl(search_path))

    def config(self, overrides: Sequence[str]) -> DictConfig:
        """With Hydra's own settings. A mistake is one line."""
        try:
            return self.hydra.compose_config(CONFIG_NAME, list(overrides), RunMode.RUN, from_shell=False)
        except (HydraException, OmegaConfBaseException) as error:
            raise self._shortened(error) from None

    def job(self, overrides: Sequence[str]) -> Config:
        """As plain data, with its interpolations resolved."""
        config = self.config(overrides)
        with open_dict(config):
            del config["hydra"]
        try:
            job: Config = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[assignment]
        except OmegaConfBaseException as error:
            file = OmegaConf.select(config, f"{str(error.full_key).partition('.')[0]}.{FILE}", default=None)
            where = f"{file}: {error.full_key}" if file else error.full_key
            raise UsageError(f"{where}: {str(error).splitlines()[0]}") from None
        if references := secrets.found(job, OmegaConf.to_container(config)):  # type: ignore[arg-type]
            job[secrets.KEY] = references
        return job | {"threads": job["threads"] or cpu.available_cores()}

    def op(self, name: str) -> ops.Op:
        return ops.parse(self.job([f"op={quoted(name)}", "shape='${op}/all'"])["op"], self.catalog)

    def _shortened(self, error: Exception) -> UsageError:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, UsageError):
            return cause
        missing = error.missing_cfg_file or "" if isinstance(error, MissingConfigException) else ""
        if missing.startswith("shape/") and missing.endswith("/default"):
            options = ", ".join([*self.catalog.options(missing.removesuffix("/default")), "all"])
            return UsageError(f"there is no {missing}.yaml; add one, or pass shape= with one of {options}")
        key = getattr(cause, "full_key", None)
        lines = (str(error).strip() or str(cause)).splitlines()[:1] + str(cause).strip().splitlines()[:1]
        return UsageError(f"{key + ': ' if key else ''}{': '.join(dict.fromkeys(lines))}")
