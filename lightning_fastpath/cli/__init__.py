"""The ``fastpath`` command. Only its workers and ``doctor`` import torch."""

import io
import os
import sys
from collections.abc import Sequence

from lightning_fastpath.errors import ConfigError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """The exit code is 0, 1 if ``compare --fail-above`` finds a regression, or 2 for bad input."""
    from lightning_fastpath.cli.arguments import parser
    from lightning_fastpath.cli.commands import complain

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a name may hold what the terminal cannot show
    try:
        arguments = parser().parse_args(argv)
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except ConfigError as error:
        complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head` has seen enough, and Python would try the pipe again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
