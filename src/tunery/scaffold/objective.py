"""Guesses a script's objective, from its options and from the metrics that its source names."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tunery.model.values import Json
from tunery.scaffold.script import Script

_VALUE = "\0"
"""Marks where a format string takes a value."""
_FIELD = re.compile(r"\{[^{}]*\}|%[-+ #\d.]*[dfgeis]")
_NAME_BEFORE_VALUE = re.compile(rf"([A-Za-z][\w/@-]*(?: [A-Za-z][\w/@-]*){{0,2}}) *[:=]? *{_VALUE}")
_PRINTING = {"print", "echo", "secho", "info", "write", "log", "set_description", "rank_zero_info"}
_LOGGING = {"log", "add_scalar", "scalar", "record"}
_LOGGING_DICTS = {"log_dict", "dumps", "print"}

# Each of these lists has the best evidence first.
_SPLITS = (r"val|valid|validation|dev|eval", r"test", None, r"train|training")
_METRICS = (
    ("maximize", r"returns?|rewards?"),
    ("minimize", r"loss"),
    ("maximize", r"acc\d?|accuracy|top1|f1|auc|auroc|bleu|iou|miou|dice|psnr"),
    ("minimize", r"error|err|mse|rmse|mae|ppl|perplexity|wer"),
)
# A name with one of these words is a summary of a metric, or a setting such as `loss_weight`.
_NOT_A_SCORE = {"best", "max", "min", "std", "last", "code", "scale", "weight", "coef"}


@dataclass(frozen=True)
class Objective:
    """A metric to minimize or maximize."""

    goal: str
    metric: str
    evidence: str = ""
    """Why it was guessed. It is empty if the user named it."""

    @property
    def is_return(self) -> bool:
        """True if it is the return of episodes in reinforcement learning."""
        return bool(re.search(r"(?i)episod\w*[ _/-](return|reward)", self.metric))

    @property
    def is_noisy(self) -> bool:
        """True if it is a return whose name doesn't say that it is a mean of several episodes."""
        return self.is_return and not re.search(r"(?i)mean|avg|average", self.metric)

    @property
    def is_loss(self) -> bool:
        """True if it is a loss, or a perplexity."""
        return bool(re.search(r"(?i)loss|ppl|perplexity", self.metric))


def guess_objective(script: Script, nodes: Sequence[ast.AST]) -> Objective | None:
    """Return the likeliest objective, or None if there is no evidence for any."""
    if script.is_trainer:
        return _of_trainer(script)
    if monitored := next(_monitored(script.config), None):
        return monitored
    ranked = []
    for position, (name, verb) in enumerate(_metric_names(nodes)):
        words = re.split(r"[\W_]+", name.lower())
        kind = _first_match([pattern for _, pattern in _METRICS], words)
        if kind is None or _NOT_A_SCORE & set(words):
            continue
        split = _first_match(_SPLITS, words)
        split = _SPLITS.index(None) if split is None else split
        # A plain `loss` is usually that of a training batch, so any other metric is better.
        is_plain_loss = split == _SPLITS.index(None) and "loss" in words
        guess = Objective(_METRICS[kind][0], name, f"the script {verb} it")
        # An agent always reports its training returns, but is often evaluated only on demand.
        split = -1 if guess.is_return and split >= _SPLITS.index(None) else split
        ranked.append(((split, is_plain_loss, kind, verb == "prints", position), guess))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def classes_named(config: Json) -> Iterator[str]:
    """Yield the modules of the classes that a config names, since they may log the metrics."""
    for mapping in _mappings(config):
        if isinstance(name := mapping.get("_target_") or mapping.get("class_path"), str):
            yield name.rpartition(".")[0]


def _of_trainer(script: Script) -> Objective:
    if not (metric := script.value("metric_for_best_model")):
        return Objective("minimize", "eval_loss", "the Trainer reports it at each evaluation")
    is_greater = script.value("greater_is_better")
    is_greater = not metric.endswith("loss") if is_greater is None else is_greater
    name = f"eval_{metric.removeprefix('eval_')}"
    return Objective("maximize" if is_greater else "minimize", name, "it is metric_for_best_model")


def _monitored(config: Json) -> Iterator[Objective]:
    """Yield the metrics that Lightning's callbacks watch."""
    for mapping in _mappings(config):
        metric, mode = mapping.get("monitor"), mapping.get("mode")
        if isinstance(metric, str) and "${" not in metric and mode in ("min", "max"):
            yield Objective(f"{mode}imize", metric, "a callback monitors it")


def _mappings(config: Json) -> Iterator[dict[str, Json]]:
    if isinstance(config, dict):
        yield config
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _mappings(item)


def _first_match(patterns: Sequence[str | None], words: Sequence[str]) -> int | None:
    """Return the position of the first pattern that matches any of the words."""
    for position, pattern in enumerate(patterns):
        if pattern and any(re.fullmatch(pattern, word) for word in words):
            return position
    return None


def _metric_names(nodes: Sequence[ast.AST]) -> Iterator[tuple[str, str]]:
    """Yield each name that the source gives a number, and `logs` or `prints`."""
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    stage = next((word for word in ("val", "valid", "validation") if word in texts), _VALUE)
    for node in nodes:
        if not isinstance(node, ast.Call) or not node.args:
            continue
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        first = node.args[0]
        if function in _LOGGING_DICTS and isinstance(first, ast.Dict):
            verb = "logs" if function == "log_dict" else "prints"
            yield from (
                (_text_of(key), verb) for key in first.keys if isinstance(key, ast.Constant)
            )
        elif function in _LOGGING and len(node.args) > 1:
            # A step that training and validation share logs a name such as f"{stage}_loss".
            name = re.sub(rf"^{_VALUE}(?=[_/])", stage, _text_of(first))
            if _VALUE not in name:
                yield name + _lightning_suffix(node, name), "logs"
        elif function in _PRINTING:
            line = " ".join(_FIELD.sub(_VALUE, _text_of(part)) for part in node.args)
            for name in _NAME_BEFORE_VALUE.findall(line):
                yield name.replace(" ", "_"), "prints"


def _lightning_suffix(call: ast.Call, name: str) -> str:
    """Return `_epoch` if Lightning logs the metric both for each step and for each epoch."""
    given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    on_epoch = given.get("on_epoch", str("train" not in name))
    return "_epoch" if given.get("on_step") == on_epoch == "True" else ""


def _text_of(node: ast.AST) -> str:
    """Return the text of an expression, with `_VALUE` for each part that is not constant."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_text_of, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Mod):
        return _text_of(node.left) + (_text_of(node.right) if isinstance(node.op, ast.Add) else "")
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _text_of(node.func.value) if node.func.attr == "format" else _VALUE
    return _VALUE
