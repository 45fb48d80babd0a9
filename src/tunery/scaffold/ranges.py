"""Proposes ranges for the usual hyperparameters, around the values that a script gives them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tunery.model.values import Json
from tunery.scaffold.script import Option, Script

MAX_PARAMETERS = 6
_Range = dict[str, Json]
_Proposer = Callable[[float, Option, Script], _Range | None]
"""Returns a range around an option's value, or None if the option should not be tuned."""

# A script with one of these options does reinforcement learning (RL).
_RL_OPTIONS = r"env|env_(id|name)|n(um)?_envs|gae_lambda|total_timesteps|buffer_size"
_HELP_SAYS_UNUSED = re.compile(
    r"deprecated|no longer|unused|not used|ignored|computed", re.IGNORECASE
)
# An option with one of these words in its name doesn't set how the model is trained.
_NOT_TRAINING = {"eval", "val", "valid", "validation", "test", "predict", "inference", "ema"}
# A name such as `min_lr` begins with one of these words, and is not the learning rate itself.
_NOT_THE_RATE = "min|minimum|warmup|warm_up|final|end|last|anneal|scale|auto|log|use|no|decay|drop"


@dataclass(frozen=True)
class ProposedParameter:
    """An option to tune, with its range as a sweep file writes it."""

    option: Option
    range: _Range
    baseline: float
    """The script's own value, which the range contains."""

    @property
    def other_value(self) -> float:
        """A value in the range other than the baseline, to test that the option can be set."""
        values = next(iter(self.range.values()))
        other: float = values[-1] if values[-1] != self.baseline else values[0]
        return other


def _floats(low: float, high: float, value: float, log: bool = False) -> _Range:
    """Return a range with round ends that contains `value`."""
    # Near 1, it is the distance from 1 that matters.
    low, high = (
        round(1 - float(f"{1 - end:.1g}"), 12) if 0.9 < end < 1 else float(f"{end:.2g}")
        for end in (low, high)
    )
    ends: _Range = {"float": [min(low, float(value)), max(high, float(value))]}
    return ends | {"log": True} if log else ends


def _ordered(*values: float) -> _Range:
    return {"choice": sorted(set(values)), "ordered": True}


def _learning_rate(value: float, *_: object) -> _Range | None:
    factor = 10 if value <= 0.1 else 3
    return _floats(value / 10, value * factor, value, log=True) if value else None


def _penalty(value: float, *_: object) -> _Range:
    """Propose a range for a penalty's weight. No log scale has 0, so 0 gets powers of ten."""
    if not value:
        return _ordered(0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
    return _floats(value / 10, min(value * 10, max(value * 3, 0.3)), value, log=True)


def _dropout(value: float, *_: object) -> _Range | None:
    return _floats(max(0, value - 0.3), min(0.8, value + 0.3), value) if value < 1 else None


def _near_one(value: float, *_: object) -> _Range | None:
    """Propose a range for a value such as 0.99, with a quarter to four times its gap to 1."""
    if not 0 < value <= 1:
        return None
    gap = (1 - value) or 0.01
    return _floats(max(value / 2, 1 - gap * 4), 1 - gap / 4, value)


def _momentum(value: float, option: Option, script: Script) -> _Range | None:
    optimizer = str(script.value("optimizer") or script.value("opt") or script.value("optim"))
    if "adam" in optimizer.lower() or re.search("norm|bn", ".".join(option.path)):
        return None
    return _near_one(value) if value else _floats(0, 0.95, value)


def _discount(value: float, option: Option, script: Script) -> _Range | None:
    # The gamma of a learning-rate schedule or of a focal loss is something else.
    is_discount = "discount" in (option.name + option.help).lower() or (
        script.has(_RL_OPTIONS) and "sched" not in option.flag
    )
    return _near_one(value) if is_discount else None


def _batch_size(value: float, option: Option, script: Script) -> _Range | None:
    # A batch may have to divide a rollout, or be a multiple of a smaller batch.
    linked = r"n(um)?_steps|rollout\w*" if script.has(_RL_OPTIONS) else ""
    if script.has(rf"\w*(micro|mini|global|total)_?batch\w*|{linked}"):
        return None
    if not isinstance(value, int) or value < 2:
        return None
    # A larger batch would leave fewer evaluations, or none, so trials couldn't be compared.
    is_by_epochs = script.is_trainer and script.value("max_steps") == -1
    if is_by_epochs and script.value("eval_strategy") == "steps":
        return None
    counts = [script.value(name) for name in ("devices", "gpus", "num_gpus", "world_size")]
    shares = [2, *(count for count in counts if isinstance(count, int) and count > 0)]
    can_halve = value % 2 == 0 and all(value // 2 % share == 0 for share in shares)
    return _ordered(value // 2 if can_halve else value, value, value * 2)


def _warmup(value: float, option: Option, script: Script) -> _Range | None:
    if script.value("lr_scheduler_type") == "constant":
        return None
    # Where the Trainer's warmup_steps is a float, a value below 1 is a share of the training.
    is_share = re.search("ratio|proportion|frac", option.name) or (
        script.is_trainer and option.type == "float"
    )
    if is_share and value < 1:
        is_overridden = option.name != "warmup_steps" and script.value("warmup_steps")
        return None if is_overridden else _floats(0, min(0.5, max(0.2, value * 2)), value)
    if value < 1 or value != int(value):
        return None
    unit = "epochs" if "epoch" in option.name else "(steps|iters|updates)"
    total = rf"(max_|num_|n_|total_|lr_decay_)?(train_)?{unit}"
    lengths = [each.number or 0 for each in script.options if re.fullmatch(total, each.name)]
    high = min([value * 2, *(length // 2 for length in lengths if length > 0)])
    return {"int": [max(1, int(value) // 4), int(high)]} if high > value else None


def _smoothing(value: float, *_: object) -> _Range | None:
    return _floats(0, max(0.2, value), value) if value < 1 else None


def _scaled(factor: float) -> _Proposer:
    """Return a proposer for a positive value whose 0 means that it is turned off."""
    return lambda value, *_: (
        _floats(value / factor, value * factor, value, log=True) if value else None
    )


def _target_update(value: float, _: Option, script: Script) -> _Range | None:
    """Propose a range for `tau`, if it is the rate at which RL updates a target network."""
    is_soft = script.has(_RL_OPTIONS) and 0 < value <= 0.1
    return _floats(value / 5, value * 5, value, log=True) if is_soft else None


_LEARNING_RATE = (
    rf"(?!(\w+_)?({_NOT_THE_RATE})_)(\w+_)?(lr|lrate|learning_?rate)"
    r"|blr|lr_?(0|base|init|max|d|g|actor|critic|backbone|encoder|head)"
)
_SMOOTHING = r"label_smoothing(_factor)?|smoothing"
# These are the kinds of hyperparameter, by the regex for their names. The most useful come first.
_KINDS: dict[str, _Proposer] = {
    _LEARNING_RATE: _learning_rate,
    r"gamma|discount(_factor)?": _discount,
    r"gae_lam(bda)?": _near_one,
    r"ent(ropy)?_(coef|coeff|cost|weight)": _penalty,
    r"clip_(coef|range|ratio|param|eps|epsilon)|eps_clip": _scaled(2),
    r"weight_?decay|wd|w?decay_weight|l2(_reg)?": _penalty,
    r"(\w+_)?dropout(_(rate|prob|p))?|drop(_rate|_prob|_path|_path_rate)?": _dropout,
    r"(per_device_)?(train_)?batch_?size|bs": _batch_size,
    r"(sgd_)?momentum": _momentum,
    r"(lr_|num_)?warm_?up(_(steps|iters|epochs|updates|ratio|proportion|frac|fraction))?": _warmup,
    _SMOOTHING: _smoothing,
    r"tau": _target_update,
    r"(vf|value|value_loss)_coeff?": _scaled(2),
    r"max_grad_norm|grad_clip|clip_grad(_norm)?|gradient_clip_val": _scaled(4),
}
_MAX_OF_A_KIND = 2


def propose_ranges(script: Script, scores_a_loss: bool) -> list[ProposedParameter]:
    """Return the options to tune, the most useful first.

    Label smoothing changes the loss itself, so it is left out if `scores_a_loss`.
    """
    parameters: list[ProposedParameter] = []
    for pattern, proposer in _KINDS.items():
        if not (scores_a_loss and pattern == _SMOOTHING):
            found = (_parameter(option, proposer, script) for option in _named(pattern, script))
            parameters += [parameter for parameter in found if parameter][:_MAX_OF_A_KIND]
    return parameters[:MAX_PARAMETERS]


def unset_options(script: Script) -> list[Option]:
    """Return the main hyperparameters that have no value to put a range around."""
    main = (_LEARNING_RATE, "weight_decay|dropout|batch_size")
    named = (option for pattern in main for option in _named(pattern, script))
    return [option for option in named if option.value is None and option.type != "other"]


def _named(pattern: str, script: Script) -> Iterator[Option]:
    """Yield the options whose names match, and that affect training."""
    for option in script.options:
        words = set("_".join(option.path).split("_"))
        is_excluded = (
            words & _NOT_TRAINING or _HELP_SAYS_UNUSED.search(option.help) or option.choices
        )
        if re.fullmatch(pattern, option.name) and option.type != "switch" and not is_excluded:
            yield option


def _parameter(option: Option, proposer: _Proposer, script: Script) -> ProposedParameter | None:
    """Return the option with its range, or None if there is no range that its parser accepts."""
    value = option.number
    if value is None or value < 0 or (proposed := proposer(value, option, script)) is None:
        return None
    kind, values = next(iter(proposed.items()))
    low, high = option.bounds
    inside = [v for v in values if (low is None or v > low) and (high is None or v < high)]
    # A bound may be open, so a range that passes it ends at the script's own value.
    values = sorted({*inside, type(values[0])(value)}) if inside != values else values
    if len(values) < 2 or (option.type == "int" and isinstance(values[0], float)):
        return None
    return ProposedParameter(option, proposed | {kind: values}, type(values[0])(value))
