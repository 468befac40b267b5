"""The page against `hlosum show --json`, on seeded random traces."""

import random
from functools import cache

import numpy as np
import pytest

import hlosum
from tests.analysis.recordings import recording
from tests.exports.page.agreement import agrees, listed, printed, where
from tests.exports.page.drivers import only_in_chromium
from tests.exports.programs import saved, spread
from tests.random_functions import random_function

pytestmark = pytest.mark.slow
SORTS = ("min", "max", "nan", "inf", "site", "op", "name", "source", "size")


@cache
def random_runs(seed):
    """Of unequal lengths. Each step's arguments may have a NaN or an inf, or a changed element."""
    function, arguments, _ = random_function(seed)
    choose = random.Random(seed)
    traced = hlosum.trace(function, level=choose.choice(["op", "kernel"]))

    def step(number):
        a, b = (np.array(each) * (number + 1) for each in arguments)
        a.flat[choose.randrange(a.size)] = choose.choice([0, 0, 0.5, 1e30, np.inf, np.nan])
        return number, traced(a, b)[1]

    return [recording(*map(step, range(choose.randint(2, 3)))) for _ in "ab"]


@pytest.mark.parametrize(
    ("driver", "seed"),
    [*(("chromium", seed) for seed in range(4)), ("firefox", 4)],
    indirect=["driver"],
)
def test_both_runs_agree_with_show(user, cli, tmp_path, seed):
    a, b = (saved(run, tmp_path, f"{n}.hsum") for n, run in enumerate(random_runs(seed)))
    user.open(a, against=b)
    agrees(user, cli, a, b)


@pytest.mark.parametrize("level", ["op", "kernel"])
@only_in_chromium
def test_each_device_agrees_with_show(user, cli, tmp_path, level):
    user.open(path := saved(spread(level), tmp_path))
    agrees(user, cli, path)
    user.choose("#device", 3)
    expected = list(map(where, printed(cli, path, "--device", 3)["records"]))
    assert sorted(place for place, _ in listed(user, 0)) == sorted(expected)
    assert user.count == len(expected)


@only_in_chromium
def test_sorts_are_those_of_show(user, cli, tmp_path):
    user.open(path := saved(random_runs(0)[1], tmp_path))
    for sort in SORTS:
        for reverse in ((), ("--reverse",))[: 2 if sort in ("min", "name") else 1]:
            user.click(f"[data-sort={sort}]")
            expected = printed(cli, path, "--sort", sort, *reverse)["records"]
            assert [place for place, _ in listed(user, 0)] == list(map(where, expected)), sort
