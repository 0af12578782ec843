"""Taking a Hugging Face object, or loading it by name."""

import os
from typing import Any

from ..errors import UserError


def pretrained(value: Any, auto_class: str) -> Any:
    """`value` itself or, if it is a hub name or a folder, what `transformers.<auto_class>` loads from it.

    No code from there is run. Whoever needs that loads the object first, and passes it.
    """
    if not isinstance(value, str | os.PathLike):
        return value
    import transformers

    name = os.fspath(value)
    try:
        return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"{auto_class} can't load {name!r}. Give a Hugging Face name, or a folder that `save_pretrained` "
            f"wrote. transformers says: {error}"
        ) from error


def model_config(name: str) -> dict[str, Any] | None:
    """The config.json of a hub name or a folder. A processor needn't have a model beside it."""
    from transformers import PretrainedConfig

    try:
        return (name and PretrainedConfig.get_config_dict(name)[0]) or None
    except OSError:
        return None
