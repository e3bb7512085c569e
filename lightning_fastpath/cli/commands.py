"""The five commands. Each returns its exit code, and its docstring is its help."""

import itertools
import os
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Literal

from lightning_fastpath.bench import jobs, rounds
from lightning_fastpath.bench.pages import comparison, page, sections, text
from lightning_fastpath.cli.selection import matched_pairs, select
from lightning_fastpath.core import storage
from lightning_fastpath.errors import ConfigError
from lightning_fastpath.option_text import parse_assignments
from lightning_fastpath.runs import Run, record_path, timestamp


def bench(arguments: Namespace) -> int:
    """Time variants of a training step against eager."""
    variants = [variant.strip() for variant in arguments.variant] or ["fastpath"]
    if "eager" in variants:
        variants.remove("eager")
    return _measure("bench", jobs.with_variants(_job(arguments), ["eager", *variants]), arguments)


def sweep(arguments: Namespace) -> int:
    """Vary batch size, image size or threads, and flag cliffs."""
    swept, values = jobs.parse_sweep(arguments.vary)
    job = _job(arguments)
    if swept in job.arguments or (swept == "threads" and job.threads):
        raise ConfigError(f"{swept} is both fixed and varied. Name it in --vary alone.")
    variants = jobs.with_variants(job, arguments.variant or ["eager"])
    return _measure("sweep", [jobs.at_value(each, swept, n) for each in variants for n in values], arguments, swept)


def compare(arguments: Namespace) -> int:
    """Say whether B is faster or slower than A, and which kernels account for it."""
    before, after = select(arguments.before), select(arguments.after)
    compared = [comparison.compare(before.run, a, after.run, b) for a, b in matched_pairs(before, after)]
    left_out = [each.label for each in before.variants if all(each is not pair.before for pair in compared)]
    left_out += [each.label for each in after.variants if all(each is not pair.after for pair in compared)]
    print(text.render(comparison.describe(before.run, after.run, compared, left_out)))
    limit = arguments.fail_above
    failed = [each for each in compared if limit is not None and each.change.is_slower_by(limit)]
    for each in failed:
        complain(f"{each.after.label} is slower by {each.change.percent:.1f}%, which is above {limit:g}%.")
    return 1 if failed else 0


def report(arguments: Namespace) -> int:
    """Show a run record, as text or as a page."""
    run = Run.load(arguments.record)
    if arguments.html is None:
        print(text.render(sections.describe(run)))
    else:
        _check_page(arguments.html, record_path(arguments.record))
        _write_page(run, arguments.html)
    return 0


def doctor(arguments: Namespace) -> int:
    """Say what this machine can use, and how to get the rest."""
    from lightning_fastpath.cli.doctor import examine

    print(text.render(examine()))
    return 0


def complain(message: str) -> None:
    print(f"fastpath: {text.printable(' '.join(message.split()))}", file=sys.stderr)


def _job(arguments: Namespace) -> jobs.Job:
    file, function = jobs.parse_target(arguments.target)
    given = parse_assignments(arguments.set, "--set")
    return jobs.Job(file, function, given, arguments.precision, arguments.device, arguments.threads, arguments.steps)


def _measure(
    command: Literal["bench", "sweep"], work: list[jobs.Job], arguments: Namespace, swept: str | None = None
) -> int:
    job = work[0]
    stem = f"{command}-{job.function}"
    out = _new_path(stem) if arguments.out is None else record_path(arguments.out)
    _check_record(out)
    if arguments.html is not None:
        _check_page(arguments.html, out)
    schedule = rounds.Schedule(arguments.rounds, arguments.verbose)
    results = rounds.measure(work, schedule, arguments.processes, arguments.at_once)
    settings = {"precision": job.precision, **{key: value for key, value in job.arguments.items() if key != swept}}
    name = f"{Path(job.file).name}:{job.function}"
    run = Run(command, name, timestamp(), results.environment, results.measurements, settings, swept)
    if arguments.out is None or (results.failures and out.exists()):  # a partial run replaces no complete one
        out = _new_path(stem)
    try:
        run.save(out)
    finally:
        print(text.render(sections.describe(run)))
    print(f"\nSaved {out}")
    if arguments.html is not None:
        _write_page(run, arguments.html)
    for failure in results.failures:
        complain(str(failure))
    return 2 if results.failures else 0


def _new_path(stem: str) -> Path:
    stem = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (Path("runs", f"{stem}{f'-{count}' if count else ''}.json") for count in itertools.count())
    return next(path for path in paths if not os.path.lexists(path))


def _check_record(path: Path) -> None:
    target = storage.writable(path)
    if target.exists() and target.stat().st_size:
        try:
            Run.load(target)
        except storage.FileError:
            raise ConfigError(f"{path} exists and is not a run record. Remove it, or choose another --out.") from None


def _check_page(path: str, record: Path) -> None:
    target = storage.writable(path)
    is_page = target.suffix.lower() in (".html", ".htm")
    if target == Path(os.path.realpath(record)) or (target.exists() and not is_page):
        raise ConfigError(f"The page would replace {path}. Give --html a name of its own that ends in .html.")


def _write_page(run: Run, path: str) -> None:
    storage.write_atomically(path, page.render(sections.describe(run)))
    print(f"Wrote {path}")
