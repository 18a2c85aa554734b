"""`horovodrun --config-file`."""

import argparse
from collections.abc import Iterator
from typing import Any

from alcoll.horovod.runner._options import SETTINGS, Setting


def fill_in(args: argparse.Namespace) -> list[str]:
    """Give options that were not typed the file's values. Returns the keys that mean nothing."""
    settings, unknown = {setting.key: setting for setting in SETTINGS}, []
    try:
        for key, value in _entries(_load(args.config_file)):
            if key == "controller":
                if str(value).lower() not in ("gloo", "mpi"):
                    raise ValueError(f"controller must be gloo or mpi, not {value!r}")
                args.controller = args.controller or value.lower()
            elif key not in settings:
                unknown.append(key)
            elif getattr(args, settings[key].dest) is None:
                setattr(args, settings[key].dest, _read(settings[key], value))
    except ValueError as error:
        raise ValueError(f"--config-file {args.config_file}: {error}") from None
    return unknown


def _load(path: str) -> Any:
    try:
        import yaml
    except ModuleNotFoundError:
        raise ValueError("reading it needs PyYAML: pip install pyyaml") from None
    try:
        # As bytes, so that the library tells the encoding.
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML: {error}") from None


def _entries(config: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(config, dict | None):
        raise ValueError("expected sections such as `timeline:`, each with indented `key: value`")
    sections = {setting.key.partition(".")[0] for setting in SETTINGS}
    for name, content in (config or {}).items():
        if isinstance(content, dict):
            yield from ((f"{name}.{key}", it) for key, it in content.items() if it is not None)
        elif name in sections and content is not None:
            raise ValueError(f"{name} must hold lines of `key: value`, not {content!r}")
        elif content is not None:
            yield str(name), content


def _read(setting: Setting, value: Any) -> Any:
    if setting.read is None:
        if str(value).lower() not in ("true", "1", "false", "0"):
            raise ValueError(f"{setting.key} must be true or false, not {value!r}")
        return str(value).lower() in ("true", "1")
    if isinstance(value, bool | dict | list):
        raise ValueError(f"{setting.key} must be a number or text, not {value!r}")
    try:
        return setting.read(str(value))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{setting.key}: {error}") from None
