"""Decides what a first sweep file holds: its command, space, baseline and objective.

`draft_sweep` is the entry point, and `layout.py` writes its result as YAML.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from tunery.command.braces import literal
from tunery.model.errors import InputError
from tunery.model.secrets import Redactor
from tunery.scaffold.objective import Objective, classes_named, guess_objective
from tunery.scaffold.ranges import ProposedParameter, propose_ranges, unset_options
from tunery.scaffold.script import PYTHON, Option, Script, ScriptReader, instead
from tunery.scaffold.words import find_secrets, with_values
from tunery.worker.commands.argument_parsers import source_nodes

_OUTPUT_FOLDER = re.compile(
    r"(out|output|outputs|save|saving|log|logs|logging|results?|run|exp|experiment|default_root"
    r"|tensorboard|tb)_?(dir|folder|directory)"
)
# These name an output in some scripts, and an input or a switch in others. The help decides.
_MAYBE_OUTPUT = re.compile(
    r"save|out|output|(checkpoints?|ckpt|model|work|save|out|output|log)_?(dir|path|file)"
)
_SAYS_OUTPUT = re.compile(r"\b(sav|writ|stor|output)", re.IGNORECASE)
_SAYS_INPUT = re.compile(r"\b(load|read|resum|restor|pre-?trained|input)", re.IGNORECASE)


@dataclass
class Draft:
    """The contents of a first sweep file."""

    path: str
    script: Script
    objectives: list[Objective]
    parameters: dict[str, ProposedParameter] = field(default_factory=dict)
    fixed: dict[Option, str] = field(default_factory=dict)
    """The options that are set to a path in `{trial.dir}`."""
    command: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    """The environment variables that the command takes secrets from."""
    checkpoints: str | None = None
    on_resume: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user should know or do before running the file."""


def draft_sweep(
    path: str, words: Sequence[str], goals: Sequence[tuple[str, str]], timeout: float
) -> Draft:
    """Read a script's options, and propose a sweep of them.

    Args:
        path: The script.
        words: Its arguments.
        goals: The objectives that the user named, such as `("minimize", "val_loss")`.
        timeout: The seconds that the script may take to parse its arguments.

    Raises:
        InputError: If the options can't be read, or none of them can be tuned.
    """
    secrets = find_secrets(words)
    reader = ScriptReader(path, timeout, Redactor(value for value, _ in secrets.values()))
    script = reader.read(words)
    nodes = source_nodes([*classes_named(script.config), path], Path())
    draft = Draft(path, script, [Objective(goal, metric) for goal, metric in goals])
    if not goals:
        _guess_objective(draft, nodes)
    scores_a_loss = not draft.objectives or any(each.is_loss for each in draft.objectives)
    proposed = propose_ranges(script, scores_a_loss)
    draft.notes += [
        f"{option.flag} has no default, so it is not tuned. To tune it, give it a value after `--`."
        for option in unset_options(script)
    ]
    draft.parameters = _by_name(_arriving(proposed, reader, words, draft))
    if not draft.parameters:
        found = f"{path} has none of the usual hyperparameters to tune, such as a learning rate."
        reasons = [note for note in draft.notes if "not tuned" in note]
        raise InputError(" ".join([found, *reasons, instead(path)]))
    draft.fixed = _outputs(script)
    if script.is_trainer:
        _adapt_to_trainer(draft, nodes)
    _write_command(draft, words, secrets)
    return draft


def _guess_objective(draft: Draft, nodes: Sequence[ast.AST]) -> None:
    if guess := guess_objective(draft.script, nodes):
        draft.objectives = [guess]
        draft.notes.append(
            f"The objective is a guess: {guess.goal} {guess.metric}. To name another, use "
            "--minimize or --maximize."
        )
    else:
        draft.notes.append(
            "No metric was found in the script's source, so the file has no objective yet. Fill "
            "in its `minimize` line, or use --minimize or --maximize."
        )


def _arriving(
    proposed: list[ProposedParameter], reader: ScriptReader, words: Sequence[str], draft: Draft
) -> list[ProposedParameter]:
    """Parse again with other values, and return the parameters whose values arrive unchanged."""
    if not proposed:
        return []
    texts = {parameter.option: str(parameter.other_value) for parameter in proposed}
    try:
        again = reader.read(with_values(words, draft.script, texts))
    except InputError as error:
        tried = " ".join(f"{option.flag}={text}" for option, text in texts.items())
        draft.notes.append(f"Check the ranges. With {tried}, {error}")
        return proposed
    values = {(option.subcommand, option.flag): option.value for option in again.options}
    arriving = []
    for parameter in proposed:
        option = parameter.option
        value = values.get((option.subcommand, option.flag))
        if value == parameter.other_value:
            arriving.append(parameter)
        else:
            draft.notes.append(
                f"{option.flag} is not tuned, since the script reads {texts[option]} as {value!r}."
            )
    return arriving


def _by_name(parameters: list[ProposedParameter]) -> dict[str, ProposedParameter]:
    """Name each parameter after its option, with the groups too where that is ambiguous."""
    names = [parameter.option.name for parameter in parameters]
    named: dict[str, ProposedParameter] = {}
    for name, parameter in zip(names, parameters, strict=True):
        name = "_".join(parameter.option.path) if names.count(name) > 1 else name
        named[f"{name}_{len(named)}" if name in named else name] = parameter
    return named


def _outputs(script: Script) -> dict[Option, str]:
    """Return the options that say where the script writes, each with a path in `{trial.dir}`."""
    outputs = {}
    for option in script.options:
        if option.type in ("switch", "other") or option.choices or option.number is not None:
            continue
        name, file = option.name, PurePath(str(option.value))
        is_folder = name.endswith("dir") or re.search("(?i)folder|director", option.help)
        is_output = _SAYS_OUTPUT.search(option.help) and not _SAYS_INPUT.search(option.help)
        is_output = _MAYBE_OUTPUT.fullmatch(name) and is_output
        if _OUTPUT_FOLDER.fullmatch(name) or (is_output and is_folder):
            outputs[option] = "{trial.dir}"
        elif is_output and re.fullmatch(r"[\w-]+\.\w+", file.name):
            outputs[option] = f"{{trial.dir}}/{file.name}"
    if script.is_trainer:  # Its other folders are inside this one by default.
        return {option: text for option, text in outputs.items() if option.name == "output_dir"}
    if script.parser == "hydra":
        outputs[Option(("hydra.run.dir",), None)] = "{trial.dir}"
        # Hydra needs quotes around a path with a space or a comma.
        return {option: f"'{text}'" for option, text in outputs.items()}
    return outputs


def _adapt_to_trainer(draft: Draft, nodes: Sequence[ast.AST]) -> None:
    """Add resuming if the script surely supports it, and say if the Trainer won't evaluate."""
    script = draft.script
    resume = next((each for each in script.options if each.name == "resume_from_checkpoint"), None)
    # The Trainer ignores this option, unless the script passes it to `train`.
    is_passed = any(getattr(node, "attr", "") == "resume_from_checkpoint" for node in nodes)
    saves = script.value("save_strategy") != "no" and not script.value("save_only_model")
    if resume and resume.value is None and is_passed and saves:
        draft.checkpoints, draft.on_resume = "checkpoint-*", [resume.flag, "{trial.load}"]
    if (script.value("eval_strategy") or script.value("evaluation_strategy")) == "no":
        draft.notes.append(
            "The Trainer won't evaluate while it trains, so no trial can be stopped early. To "
            "change that, add `--eval_strategy epoch --save_strategy epoch` after `--`."
        )
    if any(getattr(node, "attr", "") == "do_train" for node in nodes) and not script.value(
        "do_train"
    ):
        draft.notes.append("The script may not train without --do_train. Add it after `--`.")


def _write_command(draft: Draft, words: Sequence[str], secrets: dict[int, tuple[str, str]]) -> None:
    known = list(draft.parameters)
    texts = [literal(word, known) for word in words]
    for position, (value, variable) in secrets.items():
        texts[position] = f"{words[position].removesuffix(value)}{{trial.env.{variable}}}"
        draft.variables.append(variable)
        draft.notes.append(f"A secret is left out of the file. Set ${variable} before you run it.")
    values = {each.option: f"{{{name}}}" for name, each in draft.parameters.items()} | draft.fixed
    draft.command = [PYTHON, literal(draft.path, known), *with_values(texts, draft.script, values)]
