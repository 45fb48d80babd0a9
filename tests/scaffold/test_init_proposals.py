"""The ranges and the objective that `tunery init` proposes."""

import ast

import pytest

from tunery.scaffold.objective import guess_objective
from tunery.scaffold.ranges import propose_ranges
from tunery.scaffold.script import Option, Script


def proposed(values, scores_a_loss=False):
    options = tuple(Option((f"--{name}",), value) for name, value in values.items())
    parameters = propose_ranges(Script("argparse", options), scores_a_loss)
    return {each.option.flag[2:]: next(iter(each.range.values())) for each in parameters}


@pytest.mark.parametrize(
    "name",
    [
        *("lr", "weight_decay", "dropout", "momentum", "batch_size", "warmup_ratio", "tau"),
        *("warmup_steps", "label_smoothing", "gamma", "gae_lambda", "ent_coef", "clip_coef"),
    ],
)
def test_every_range_contains_its_default(name):
    count = 0
    for value in (0, 0.0, 1e-8, 2.5e-4, 0.123, 0.5, 0.85, 0.95, 0.9997, 1, 1.0, 3, 20, 512):
        if values := proposed({name: value, "env_id": "x"}).get(name):
            count += 1
            assert 0 <= values[0] <= value <= values[-1]
            assert values[0] < values[-1]
            if name in ("dropout", "momentum", "gamma", "gae_lambda", "label_smoothing"):
                assert values[-1] <= 1
    assert count
    assert not any(proposed({name: value}) for value in (None, -1, "auto", True))


@pytest.mark.parametrize(
    "values",
    [
        {"seed": 1, "log_interval": 10, "eval_batch_size": 8, "eval.batch_size": 8, "nhead": 2},
        {"min_lr": 1e-6, "warmup_lr": 1e-5, "lr_decay": 0.1, "bn.momentum": 0.1, "gamma": 0.7},
        {"batch_size": 64, "micro_batch_size": 8},
        {"batch_size": 64, "n_steps": 128, "env": "CartPole-v1"},
        {"momentum": 0.9, "optimizer": "AdamW"},
        {"lr": 0, "batch_size": 0, "warmup_steps": 0, "max_grad_norm": 0},
        {"warmup_epochs": 5, "epochs": 6},
    ],
)
def test_what_is_left_alone(values):
    assert not proposed(values)


def test_a_batch_still_divides_among_the_devices():
    assert proposed({"batch_size": 24, "devices": 8}) == {"batch_size": [24, 48]}


def test_label_smoothing_is_not_compared_by_the_loss_that_it_changes():
    assert not proposed({"label_smoothing": 0.1}, scores_a_loss=True)


def test_at_most_six_are_proposed():
    names = ["tau", "vf_coef", "ent_coef", "clip_coef", "gae_lambda", "gamma", "dropout", "lr"]
    found = proposed(dict.fromkeys(names, 0.1) | {"env": "x"})
    assert list(found) == ["lr", "gamma", "gae_lambda", "ent_coef", "clip_coef", "dropout"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("self.log('train_loss', a); self.log('val/acc', b)", "maximize val/acc"),
        ("self.log('val_loss', a, on_step=True)", "minimize val_loss_epoch"),
        ("self.log(f'{stage}_loss', a); step('val')", "minimize val_loss"),
        ("self.log_dict({'val_f1': a, 'test_loss': b})", "maximize val_f1"),
        (
            "w.add_scalar('losses/value_loss', a); w.add_scalar('charts/episodic_return', b)",
            "maximize charts/episodic_return",
        ),
        (
            "w.add_scalar('eval/episodic_return', a); print(f'episodic_return={b}')",
            "maximize episodic_return",
        ),
        ("print('| loss {:5.2f} | valid loss {:5.2f}'.format(a, b))", "minimize valid_loss"),
        ("print(f'Loss: {a}'); print('Accuracy:', b)", "maximize Accuracy"),
        ("log.info('best val_loss %f, val_error %.2f', a, b)", "minimize val_error"),
        ("print(json.dumps({'epoch': 1, 'rmse': a}))", "minimize rmse"),
        ("print(f'took {seconds}'); print('the loss is high')", None),
    ],
)
def test_the_guess(source, expected):
    guess = guess_objective(Script("argparse", ()), list(ast.walk(ast.parse(source))))
    assert (guess and f"{guess.goal} {guess.metric}") == expected
