"""The page against `hlosum show --json`, on seeded random traces."""

import random
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from tests.analysis.recordings import recording
from tests.exports.page.agreement import agrees, listed, printed, where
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
    [*(("chromium", seed) for seed in (0, 2, 3)), ("firefox", 4)],
    indirect=["driver"],
)
def test_both_runs_agree_with_show(user, cli, tmp_path, seed):
    a, b = (saved(run, tmp_path, f"{n}.hsum") for n, run in enumerate(random_runs(seed)))
    user.open(a, against=b)
    agrees(user, cli, a, b)


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_each_device_agrees_with_show(user, cli, tmp_path, level):
    user.open(path := saved(spread(level), tmp_path))
    agrees(user, cli, path)
    user.choose("#device", 3)
    expected = list(map(where, printed(cli, path, "--device", 3)["records"]))
    assert sorted(place for place, _ in listed(user, 0)) == sorted(expected)
    assert user.count == len(expected)


def mixed(dtype):
    """Ties, zeros of both signs, NaNs, and values that differ only in their last bits."""
    values = [1, -1, 0, -0.0, np.nan, np.inf, 1 + 2**-20, -1 - 2**-40, 1 + 2**-40, -3e38, 1e-30]
    arrays = [np.full(n % 3 + 1, value, dtype) for n, value in enumerate(values)]
    with jax.enable_x64():
        return hlosum.trace(lambda *xs: [jnp.abs(x) - x for x in xs])(*arrays)[1]


@pytest.mark.parametrize(
    ("driver", "dtype", "sorts"),
    [("chromium", "f4", SORTS), ("chromium", "f8", SORTS[:2]), ("firefox", "f8", SORTS[:1])],
    indirect=["driver"],
)
def test_sorts_are_those_of_show(user, cli, tmp_path, dtype, sorts):
    user.open(path := saved(mixed(dtype), tmp_path))
    for sort in sorts:
        for reverse in ((), ("--reverse",)):
            user.click(f"[data-sort={sort}]")
            expected = printed(cli, path, "--sort", sort, *reverse)["records"]
            assert [place for place, _ in listed(user, 0)] == list(map(where, expected)), sort
