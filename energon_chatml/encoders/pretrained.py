"""Taking a Hugging Face object, or loading it by name."""

import os
from typing import Any

from ..errors import UserError


def pretrained(value: Any, auto_class: str) -> Any:
    """`value` itself or, if it is a hub name or a folder, what `transformers.<auto_class>` loads from it."""
    if not isinstance(value, str | os.PathLike):
        return value
    import transformers

    try:
        return getattr(transformers, auto_class).from_pretrained(os.fspath(value))
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"{auto_class} can't load {os.fspath(value)!r}: {error}") from error


def model_config(name: str) -> dict[str, Any] | None:
    """The config.json of a hub name or a folder. A processor needn't have a model beside it."""
    from transformers import PretrainedConfig

    try:
        return (name and PretrainedConfig.get_config_dict(name)[0]) or None
    except OSError:
        return None
