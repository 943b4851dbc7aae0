"""The `raytrainer` command, which inspects and controls runs through their stored files.

It imports neither torch nor Ray.
"""

from __future__ import annotations

import sys
from typing import Annotated, NoReturn

import typer

from raytrainer import __version__
from raytrainer.cli.commands import compare, ls, profile, show, stop, sync, watch
from raytrainer.cli.common import print_text
from raytrainer.errors import RaytrainerError
from raytrainer.redaction import redact
from raytrainer.text import one_line
from raytrainer.ui.display import print_line

app = typer.Typer(
    add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, name="raytrainer"
)
for command in (ls, show, compare, watch, stop, profile, sync):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Inspect and control training runs, from any machine that can reach their storage."""
    if context.invoked_subcommand is None:
        print_text(__version__ if version else context.get_help())


def main() -> NoReturn:
    """Run the command line, and turn expected errors into one line and an exit code."""
    try:
        sys.exit(app(standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except (RaytrainerError, OSError) as error:
        _fail(str(error), 1)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer does not export its usage errors.
            raise
        _fail(f"{error.format_message()} See raytrainer --help.", 2)


def _fail(message: str, code: int) -> NoReturn:
    """Print an error as one redacted line on stderr, and exit with `code`."""
    print_line(f"raytrainer: {one_line(redact(message))}", sys.stderr)
    sys.exit(code)
