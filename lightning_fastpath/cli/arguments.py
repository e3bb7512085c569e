"""The command line."""

import argparse
import math
from collections.abc import Callable
from typing import NoReturn

from lightning_fastpath import __version__
from lightning_fastpath.cli import commands
from lightning_fastpath.errors import ConfigError

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
_SHORT_PRECISIONS = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed", "64": "64-true"}  # as the Trainer's
_RECORD = "a run record or its folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="fastpath", description="Shows where a training step's time goes, and what has changed it.")
    top.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = top.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        added = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        added.set_defaults(run=run)
        return added

    _add_measuring(command(commands.bench), "to compare with eager (default: fastpath)", rounds=10)

    compare = command(commands.compare)
    compare.add_argument("before", metavar="A", help=f"{_RECORD}; add :VARIANT to pick one")
    compare.add_argument("after", metavar="B", help="the same, for the run that is judged")
    compare.add_argument(
        "--fail-above", type=_percent, metavar="PERCENT", help="exit with 1 if B is slower by more, and beyond noise"
    )

    sweep = command(commands.sweep)
    sweep.add_argument(
        "--vary", required=True, metavar="NAME=VALUES", help="batch_size=1,2,4 or image_size=110..120 or threads=2..8:2"
    )
    _add_measuring(sweep, "to sweep (default: eager)", rounds=6)

    report = command(commands.report)
    report.add_argument("record", metavar="RUN", help=_RECORD)
    report.add_argument("--html", metavar="FILE", help="write one self-contained page, in place of the text")

    command(commands.doctor)
    return top


def _add_measuring(command: argparse.ArgumentParser, purpose: str, rounds: int) -> None:
    add = command.add_argument
    add("target", metavar="FILE.py:FUNCTION", help="a function that returns a LightningModule and a DataLoader")
    kinds = "eager, fastpath, compile, compile-graphs, FastPath's options as KEY=VALUE,... or its YAML config"
    add("--variant", action="append", default=[], help=f"what {purpose}: {kinds}; may be repeated")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an argument of the function; may be repeated")
    add("--precision", type=_precision, default="32-true", help=f"{', '.join(_PRECISIONS)} (default: %(default)s)")
    add("--device", choices=("auto", "cpu", "cuda"), default="auto")
    add("--threads", type=at_least(1), metavar="N", help="torch's CPU threads")
    add("--rounds", type=at_least(3), default=rounds, metavar="N", help="turns of each process (default: %(default)s)")
    add("--steps", type=at_least(1), metavar="N", help="steps in a round (default: a quarter of a second's worth)")
    add("--processes", type=at_least(1), default=1, metavar="N", help="repeat it all in N fresh processes")
    add("--at-once", type=at_least(1), metavar="N", help="keep only N models in memory (default: all)")
    add("--out", metavar="FILE", help="where to save the run record (default: a new file in runs/)")
    add("--html", metavar="FILE", help="also write the page")
    add("--verbose", action="store_true", help="show what the training processes print")


def _precision(text: str) -> str:
    if (precision := _SHORT_PRECISIONS.get(text, text)) not in _PRECISIONS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_PRECISIONS)}")
    return precision


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {lowest}")
        return int(text)

    return count


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5")
    return percent
