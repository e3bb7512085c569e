"""Which measurements ``compare A B`` means."""

import os
from dataclasses import dataclass

from lightning_fastpath.bench.workloads import split_name
from lightning_fastpath.errors import ConfigError, nearest
from lightning_fastpath.runs import Measurement, Run


@dataclass(frozen=True)
class Selection:
    run: Run
    variants: tuple[Measurement, ...]


def select(text: str) -> Selection:
    """From ``RUN`` or ``RUN:VARIANT``. Either part may hold colons of its own.

    Of a name such as ``sd/eager``, either half picks all that share it.
    """
    splits = [(text, ""), *((text[:at], text[at + 1 :]) for at in reversed(range(len(text))) if text[at] == ":")]
    path, name = next((split for split in splits if os.path.exists(os.path.expanduser(split[0]))), splits[0])
    run = Run.load(path)
    chosen = tuple(each for each in run.variants if name in ("", each.name, each.label, *split_name(each.name)))
    if not chosen:
        raise ConfigError(f"{path} has no variant {name!r}. {nearest(name, [each.label for each in run.variants])}")
    return Selection(run, chosen)


def matched_pairs(before: Selection, after: Selection) -> list[tuple[Measurement, Measurement]]:
    if len(before.variants) == len(after.variants) == 1:
        return [(before.variants[0], after.variants[0])]
    by_name = any(len({split_name(each.name)[1] for each in side.variants}) > 1 for side in (before, after))

    def key_of(each: Measurement) -> tuple[str, int | None]:
        return each.name if by_name else split_name(each.name)[0], each.value

    earlier = {key_of(each): each for each in before.variants}
    if pairs := [(earlier[key_of(each)], each) for each in after.variants if key_of(each) in earlier]:
        return pairs
    first, second = (", ".join(each.label for each in side.variants[:6]) for side in (before, after))
    raise ConfigError(f"No variant is in both runs: A has {first}; B has {second}. Pick one of each with RUN:VARIANT.")
