"""Lists conditions with the answers that both the server's filter and a report's must give."""

import math

import tunery as tn
from tunery.web.registry import SweepRegistry

_SPACE = {
    "lr": tn.Float(1e-4, 1, log=True),
    "optimizer": ["adam", "sgd"],
    "momentum": tn.Float(0, 1, when={"optimizer": "sgd"}),
    "lambda": tn.Int(0, 9),
    "model": {"widths": [[8], [8, 16]], "norm": [None, True]},
    "decay": tn.Choice([{"kind": "cosine"}, {"kind": "step", "every": 3}]),
}
_NAMES = ("lr", "optimizer", "momentum", "lambda", "model.widths", "model.norm", "decay")
_CONFIGS = [
    (0.001, "adam", ..., 1, [8], None, {"kind": "cosine"}),
    (0.01, "sgd", 0.9, 2, [8, 16], True, {"kind": "step", "every": 3}),
    (0.1, "sgd", 0.3, 3, [8], True, {"kind": "cosine"}),
    (1.0, "adam", ..., 4, [8, 16], None, {"kind": "cosine"}),
    (0.5, "adam", ..., 5, [8], None, {"kind": "cosine"}),
]


def _curve(config):
    if config["lambda"] == 5:
        raise MemoryError("out of memory")
    loss = math.nan if config["lambda"] == 4 else 1 / config["lambda"]
    extra = {f"m{number}": number * config["lambda"] for number in range(12)}
    yield 2, {"loss": loss, "val/acc": config["lambda"] / 10, "top 5": config["lambda"], **extra}


def make_sweep(path):
    """Make five trials. The fourth gives NaN, the fifth fails, and the second has a star."""
    pairs = (zip(_NAMES, values, strict=True) for values in _CONFIGS)
    initial = [{name: value for name, value in each if value is not ...} for each in pairs]
    options = {"minimize": "loss", "scheduler": "fifo", "search": "random", "workers": 1}
    tn.simulate(_curve, _SPACE, **options, initial=initial, trials=5, path=path)
    sweep = SweepRegistry(path).get()
    sweep.annotation_folder().set_star(2, True)
    sweep.annotation_folder().set_note(3, "ship it", "")
    return sweep


MATCHES = [
    ("lr == 0.01", [2]),
    ("lr != 0.01", [1, 3, 4, 5]),
    ("1e-3 < lr <= .1", [2, 3]),
    ("lr>=0.1 and optimizer=='adam'", [4, 5]),
    ('optimizer == "sgd" or not lr > 0.001', [1, 2, 3]),
    ("not (lr > 0.01 and lambda < 5)", [1, 2, 5]),
    ("lambda == 1 or lambda == 2 and lr > 0.5", [1]),
    ("momentum < 0.5", [3]),
    ("momentum != 0.9", [1, 3, 4, 5]),
    ("momentum == null", [1, 4, 5]),
    ("momentum + 1 > 0", [2, 3]),
    ("momentum == 0.1 + 0.2", [3]),
    ("loss < 0.6", [2, 3]),
    ("score == None", [4, 5]),
    ("metrics.loss != null", [1, 2, 3]),
    ("val/acc >= 0.3", [3, 4]),
    ("`top 5` == 2", [2]),
    ("m11 > 30", [3, 4]),
    ("status in ['failed', 'stopped']", [5]),
    ("status not in ('failed',)", [1, 2, 3, 4]),
    ("'memory' in reason", [5]),
    ("id in [1, 3] or trial == 5", [1, 3, 5]),
    ("time >= 2 and step == 1 and attempts == 1 and origin == 'initial'", [1, 2, 3, 4]),
    ("model.norm", [2, 3]),
    ("model.norm == 1", [2, 3]),
    ("config.model.widths == [8, 16]", [2, 4]),
    ("model.widths > [8]", [2, 4]),
    ("model.widths[1] == 16", [2, 4]),
    ("model.widths[-1] == 8", [1, 3, 5]),
    ("len(model.widths) == 2 and sum(model.widths) == 24", [2, 4]),
    ("max(model.widths) - min(lambda, 3) == 14", [2]),
    ("decay.kind == 'step'", [2]),
    ("'every' in decay and decay['every'] == 3", [2]),
    ("optimizer < 'b'", [1, 4, 5]),
    ("optimizer > 1", []),
    ("optimizer + 'x'", []),
    ("lambda % 2 == 1 and -lambda // 2 == -2", [3]),
    ("-lambda % 3 == 2", [1, 4]),
    ("-lambda ** 2 == -4", [2]),
    ("2 ** -lambda == 0.25", [2]),
    ("lambda - 1 - 1 == 1", [3]),
    ("1 / (lambda - 1) == null", [1]),
    ("round(lambda / 2) == 2", [3, 4, 5]),
    ("round(loss, 2) == 0.33", [3]),
    ("int(lambda / 2) == abs(-1)", [2, 3]),
    ("(lr if optimizer == 'adam' else momentum) > 0.4", [2, 4, 5]),
    ("[]", []),
    ("starred", [2]),
    ("'ship' in note", [3]),
]

MISTAKES = [
    ("lr = 0.01", "this is not a valid condition. Write == to compare."),
    ("lr <", "this is not a valid condition. Use names, numbers"),
    ("lr < 1 lambda > 2", "this is not a valid condition. Use names, numbers"),
    ("(lr < 1", "this is not a valid condition. Use names, numbers"),
    ("lr < 1 && lambda > 2", "this is not a valid condition. Use names, numbers"),
    ("optimizer == 'sgd", "unknown name 'sgd'."),
    ("(lr < 1) & (lambda > 2)", "this is not allowed here."),
    ("momentum is None", "this is not allowed here."),
    ("optimiser == 'sgd'", "unknown name 'optimiser'. Did you mean 'optimizer'?"),
    ("val/ac > 1", "unknown name 'val/ac'. Did you mean 'val/acc'?"),
    ("optimizer == adam", "unknown name 'adam'."),
    ("zzzz", "unknown name 'zzzz'. Use one of: "),
    ("constructor", "unknown name 'constructor'."),
    ("status == 'faild'", "unknown status 'faild'. Did you mean 'failed'?"),
    ("status in ['failed', 'x']", "unknown status 'x'. Use one of: "),
    ("log(lr) < 1", "in 'log(lr) < 1': unknown function 'log'. Use one of: "),
    ("abs(lr, 2)", "in 'abs(lr, 2)': abs can't take 2 arguments."),
]
