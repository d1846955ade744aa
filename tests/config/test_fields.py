import importlib
import pkgutil
from dataclasses import is_dataclass

import geoalloc.config
from geoalloc.cli.settings import declared_keys


def test_every_key_of_every_verb_says_what_it_means():
    modules = pkgutil.iter_modules(geoalloc.config.__path__, "geoalloc.config.")
    members = [vars(importlib.import_module(module.name)) for module in modules]
    schemas = {each[name] for each in members for name in each if name.endswith("Config")}
    assert len(schemas) >= 4
    for schema in schemas:
        for name, key in declared_keys(schema).items():
            assert is_dataclass(key.type) or key.metadata["about"].endswith("."), name
