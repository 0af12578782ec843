"""The options from which `check`, `plan` and `preview` build an encoder."""

import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
import msgspec

if TYPE_CHECKING:
    from ..encoders.base import BaseEncoder
    from ..encoders.chat.encoder import ChatMLTaskEncoder


def _json_object(text: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text, type=dict)
    except msgspec.DecodeError:
        raise ValueError(f"""{text} isn't a JSON object such as '{{"enable_thinking": false}}'.""") from None


_OPTIONS = [
    click.option(
        "--processor",
        metavar="NAME",
        help="The model's processor or tokenizer: a Hugging Face name or folder.",
    ),
    click.option("--seq-length", type=click.IntRange(min=2), metavar="N", help="The tokens in a row."),
    *(
        click.option(f"--{name}", metavar="NAME", help="As in the encoder.")
        for name in ("task", "layout", "on-overflow", "train-on", "weigh-by", "context", "stop-token")
    ),
    *(
        click.option(f"--{name}", type=click.IntRange(min=1), metavar="N", help="As in the encoder.")
        for name in ("pad-multiple", "min-pixels", "max-pixels", "max-frames")
    ),
    click.option("--max-fps", type=float, metavar="N", help="As in the encoder."),
    click.option("--system", metavar="TEXT", help="As in the encoder."),
    click.option("--template-kwargs", type=_json_object, metavar="JSON", help="As in the encoder."),
    click.option("--dummy-image", is_flag=True, default=None, help="As in the encoder."),
    click.option(
        "--encoder",
        metavar="MODULE:NAME",
        help="Your own encoder, or a function that returns it, in place of the options above.",
    ),
]


def encoder_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command takes them as `**encoder_settings`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def encoder_from(
    settings: dict[str, Any], *, default_seq_length: int | None = None
) -> "ChatMLTaskEncoder | None":
    """The chat encoder, or None if no option asks for one."""
    if (encoder := any_encoder_from(settings, default_seq_length=default_seq_length)) is None:
        return None
    from ..encoders.chat.encoder import ChatMLTaskEncoder

    if not isinstance(encoder, ChatMLTaskEncoder):
        raise click.UsageError(
            f"--encoder gives a {type(encoder).__name__}, but this command needs a ChatMLTaskEncoder. "
            "Leave the option out."
        )
    return encoder


def any_encoder_from(
    settings: dict[str, Any], *, default_seq_length: int | None = None
) -> "BaseEncoder | None":
    """With --encoder, this may be the encoder of captioned images or of audio too."""
    given = {name: value for name, value in settings.items() if value not in (None, ())}
    if "encoder" in given:
        if len(given) > 1:
            raise click.UsageError(
                "--encoder takes the place of the other options of the encoder. Give it alone."
            )
        return _imported_encoder(given["encoder"])
    if "processor" not in given and (default_seq_length or not given):
        return None
    if "processor" not in given or not given.setdefault("seq_length", default_seq_length):
        raise click.UsageError("The encoder needs both --processor and --seq-length.")
    from ..encoders.chat.encoder import ChatMLTaskEncoder

    return ChatMLTaskEncoder(**given)


def _imported_encoder(name: str) -> "BaseEncoder":
    from ..encoders.base import BaseEncoder

    sys.path.append("")  # the module may be in the current folder
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"--encoder {name} can't be imported ({error}). Give MODULE:NAME.") from error
    encoder = found() if callable(found) else found
    if not isinstance(encoder, BaseEncoder):
        raise click.UsageError(
            f"{name} gives a {type(encoder).__name__}, but it must give one of our task encoders."
        )
    return encoder
