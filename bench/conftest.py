"""`pytest bench`: a test for each implementation in each case."""

import argparse
import shlex
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pytest

from prefixattn.bench.harness.session import Session
from prefixattn.cli.bench import Choice, add_arguments, choose_cases

CHOICE = pytest.StashKey[Choice]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench", default="", metavar="ARGUMENTS", help="those of `prefixattn bench`, in one string")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    parser = argparse.ArgumentParser(prog="pytest bench --bench")
    add_arguments(parser)
    parser.set_defaults(out="build/bench")
    try:
        choice = choose_cases(parser.parse_args(shlex.split(metafunc.config.getoption("--bench", ""))))
    except (OSError, ValueError) as error:
        pytest.fail(str(error), pytrace=False)
    metafunc.config.stash[CHOICE] = choice
    pairs = {f"{case.result.id}/{row.name}": (case, row.name) for case in choice.chosen for row in case.result.rows}
    metafunc.parametrize(("case", "implementation"), pairs.values(), ids=pairs)


@pytest.fixture(scope="session")
def bench_session(pytestconfig: pytest.Config) -> Iterator[Session]:
    cases, _, settings = pytestconfig.stash[CHOICE]
    with closing(Session(cases, settings)) as session:
        yield session
    session.draw_charts()


def pytest_benchmark_update_machine_info(machine_info: dict[str, Any]) -> None:
    del machine_info["node"]  # the host's name
