"""The `energon-chatml` command. Each subcommand is a module of this package, imported when it is run."""

import errno
import gc
import importlib
import re

import click

from ..errors import UserError

# Listed here so that --help imports none of them.
_COMMANDS = {
    "demo": "Draw a small dataset, convert it and train on it, with no input.",
    "convert": "Turn JSON, JSONL, CSV or Parquet rows into a dataset.",
    "prepare": "Index tar files that already exist, and describe them.",
    "check": "Read a whole dataset and report what is wrong with it.",
    "plan": "Measure a dataset, and say what a training run will hold.",
    "preview": "Write a web page that shows samples of a dataset.",
    "tokenize": "Turn text into Megatron's .bin and .idx files.",
}
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a user's data can't steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        gc.disable()  # imports make many objects and no garbage, so collecting would only slow the start
        try:
            return getattr(importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name)
        finally:
            gc.freeze()
            gc.enable()

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(printable(str(error))) from error
        except BrokenPipeError:
            raise  # click ends quietly when its reader has gone
        except OSError as error:
            raise click.ClickException(printable(_explain(error))) from error
        except RuntimeError as error:
            if not str(error).startswith("DataLoader worker"):
                raise
            raise click.ClickException(
                f"{str(error).strip(' .')}. If memory ran out, use fewer --workers."
            ) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def _explain(error: OSError) -> str:
    message = f"{error.filename}: {error.strerror}." if error.filename and error.strerror else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message += " Free some space and run the same command again."
    return message


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="energon_chatml")
def main() -> None:
    """ChatML, captioned-image and audio-text data for Megatron-Energon."""
