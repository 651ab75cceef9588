"""What the benchmark's tests share."""

from dataclasses import replace
from itertools import count

from prefixattn.bench.batches import Format, RequestSpec, own
from prefixattn.bench.cases.suites import option_cases
from prefixattn.bench.harness.timer import Timer
from prefixattn.bench.peers import implementations

SMALL = Format(4, 2, 64)
MIXED = [own(40, 5), own(21, 1)]
OPTIONS = option_cases(MIXED, MIXED, 9)
SHARED = [RequestSpec([("doc", 35), ("own", 3)], 2)] * 3


def measure(case, timer=None, skip=()):
    for name in skip:
        case.result.row(name).drop("skipped", "")
    case.measure(case.result, timer or Timer(3, lambda name: None))
    return {row.name: row for row in case.result.rows}


def timed(rows):
    return {name for name, row in rows.items() if row.micros}


def small(attention):
    """An option's case with few heads."""
    return replace(attention, format=attention.format._replace(q_heads=4, kv_heads=2))


def spoiled(change):
    def make_run(inputs):
        run, calls = implementations.ours(inputs, "auto"), count()
        return lambda: (change(run()[0].clone(), inputs, next(calls)),)

    return make_run


def fail(inputs):
    raise RuntimeError("cannot open /home/someone/lib/kernel.so\nand more")
