from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from npusim.cli import main

# The first example of a test may compile a kernel, so no deadline applies.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """The tests of PyTorch define modules, and so import it as soon as they are collected."""
    if collection_path.name.startswith("test_pytorch") and "not models" in config.option.markexpr:
        return True


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `npusim ARGUMENTS` in this process."""

    def invoke(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Outcome(ended.value.code, *capsys.readouterr())

    return invoke
