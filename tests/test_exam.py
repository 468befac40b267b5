"""A seeded part of the exam in benchmarks/exam."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.exam import jobs, models, training
from benchmarks.exam.marks import Marks, Truth
from benchmarks.exam.questions import KINDS, Paper

pytestmark = [pytest.mark.slow, pytest.mark.cpu]


@pytest.mark.parametrize(
    ("model", "dtype", "kinds"),
    [("flax_lstm", "float32", KINDS[:3]), ("equinox_gru", "bfloat16", KINDS[3:])],
)
def test_no_answer_is_wrong(model, dtype, kinds):
    paper = Paper(models.MODELS[model](jnp.dtype(dtype)), marks := Marks())
    paper.healthy()
    for kind in kinds:
        paper.faulty(kind, np.random.default_rng(0))
    assert marks.counts["questions"] > 50 and marks.passes(), marks.mistakes


def test_state_in_place():
    jobs.JOBS["refs"](marks := Marks(), jnp.dtype("float32"))
    assert marks.counts["questions"] == 12 and not marks.mistakes


def test_a_false_all_clear_fails_the_exam():
    (marks := Marks()).mark(
        "", {"verdict": "same", "summary": "", "notes": [], "causes": []}, Truth(True)
    )
    assert not marks.passes()


def test_training_runs(tmp_path):
    chosen = training.settings(4, seed=5)
    assert [training.mark(each, tmp_path / str(each.seed)) for each in chosen] == [
        "clean",
        "right",
    ] * 2
