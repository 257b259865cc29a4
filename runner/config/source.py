"""Serves the catalog to Hydra, in place of its own file reader.

Hydra's reader ignores a user's file that has a built-in's name, misses `.yml`, and answers a tab or UTF-16
with a traceback.
"""

import json
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.catalog import BUILT_IN, Catalog
from runner.core.errors import UsageError


class CatalogSource(ConfigSource):
    """Its path is what the catalog is made from, as JSON, so that it travels with a launcher's jobs."""

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider=provider, path=path)
        self._catalog = Catalog(*json.loads(self.path))

    @staticmethod
    def scheme() -> str:
        return "opsweep"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        parent, _, name = config_path.rpartition("/")
        return not config_path or name in self._catalog.subgroups(parent)

    def is_config(self, config_path: str) -> bool:
        group, name = _split(config_path)
        if not group:
            return name == "config"
        return name.partition(":")[0] in self._catalog.options(group) or self._is_made_up(group, name)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        groups = [] if results_filter == ObjectType.CONFIG else self._catalog.subgroups(config_path)
        files = (
            self._catalog.options(config_path) if config_path and results_filter != ObjectType.GROUP else []
        )
        return sorted({*groups, *files})

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = _split(config_path)
        name, _, index = name.partition(":")
        path = self._catalog.options(group).get(name) if group else BUILT_IN / "config.yaml"
        content: dict[str, Any]
        if path is None:
            # `all`, or the default shape of an op that has no shape files.
            files = [self._catalog.read(group, other) for other in self._catalog.options(group)]
            content, package = {"cases": files} if files else {}, None
        else:
            content, package = self._catalog.document(path)
            content = self._catalog.read(group, name) if group else content
        if index:
            content = content | {"name": f"{name}:{index}"}
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise UsageError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, {"package": package})

    def _is_made_up(self, group: str, name: str) -> bool:
        if not group.startswith("shape/"):
            return False
        if group == "shape/None":  # before its jobs, Hydra composes once without the keys that are swept
            return True
        return name == "all" or (name == "default" and not self._catalog.options(group))


def _split(config_path: str) -> tuple[str, str]:
    group, _, name = config_path.removesuffix(".yaml").rpartition("/")
    return group, name
