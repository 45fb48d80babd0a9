"""The warning for an objective whose name suggests the opposite goal, such as maximizing a loss."""

import pytest

from tunery.model.spec import Objective
from tunery.runtime.plan import direction_warning


@pytest.mark.parametrize(
    ("metric", "doubted"),
    [
        ("val_acc", ["minimize"]),
        ("eval/Accuracy", ["minimize"]),
        ("macro-f1", ["minimize"]),
        ("reward_loss", ["maximize"]),
        ("mean_squared_error", ["maximize"]),
        ("test_neg_mean_squared_error", []),
        ("-loss", []),
        ("1-acc", []),
        ("acc_gap", []),
        ("gloss", []),
        ("損失", []),
    ],
)
def test_only_a_name_that_plainly_means_the_other_goal_gets_a_warning(metric, doubted):
    goals = ("minimize", "maximize")
    assert [goal for goal in goals if direction_warning(Objective(metric, goal))] == doubted
