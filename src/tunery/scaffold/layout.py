"""Writes a draft as the text of a sweep file, with comments for the person who will edit it."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from tunery.display.text import printable
from tunery.formats.yaml_writer import write_key, write_mapping, write_sequence, write_value
from tunery.model.secrets import Redactor
from tunery.scaffold.draft import Draft
from tunery.scaffold.script import Option

_WIDTH = 100
_TRIALS = 20
_HEADINGS = ("Numbers", "Choices", "Switches", "Unset", "Others")
_PLAIN_WORD = re.compile(r"[\w@%+=:,./{}-]+", re.ASCII)
# Text is listed only if it is a short word such as `adam`, under a name that suggests no secret.
_SHORT_WORD = re.compile(r"[A-Za-z][\w-]{0,15}|[a-z]+(_[a-z]+){1,3}", re.ASCII)
_PRIVATE_NAME = re.compile(r"key|token|pass|pwd|secret|auth|cred|login|sig|pat$")
# These options say where and how a script runs, and not what it learns.
_NOT_HYPERPARAMETERS = re.compile(
    r"(?:^|_)(seed|dir|path|file|folder|config|devices?|cuda|gpus?|cpu|tpu|accelerator|workers"
    r"|log|logs|logger|logging|wandb|hub|save|resume|checkpoints?|ckpt|cache|ddp|fsdp|deepspeed"
    r"|dataloader|eval|test|debug|verbose|report|token|rank|port|help)(?:_|$)"
)


def sweep_text(draft: Draft) -> str:
    """Return the whole file."""
    sections = (_command(draft), _space(draft), _objectives(draft), _limits(), _rest(draft))
    return (
        "\n".join("".join(f"{line}\n" for line in section) for section in sections).strip() + "\n"
    )


def _comment(text: str, indent: str = "") -> list[str]:
    lead = f"{indent}# "
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=lead,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _command(draft: Draft) -> Iterator[str]:
    yield "# Save this file in the folder where you ran `tunery init`. Trials run in its folder."
    if draft.variables:
        yield from _comment(f"Set these secrets in the environment: {', '.join(draft.variables)}.")
    if all(word.isascii() and word.isprintable() for word in draft.command):
        yield "command: >-"
        yield from _folded(draft.command)
    else:
        yield "command:"
        yield from (f"  - {write_value(word)}" for word in draft.command)
    if draft.checkpoints:
        yield f"checkpoints: {write_value(draft.checkpoints)}  # A paused trial resumes from these."
        yield f"on_resume: {write_value(draft.on_resume)}"


def _folded(words: Sequence[str]) -> list[str]:
    """Quote the words, and fill lines with them. A flag stays on the same line as its value."""
    pieces: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        quoted = word if _PLAIN_WORD.fullmatch(word) else shlex.quote(word)
        if "'" in word and not re.search(r'["$`\\]', word):
            quoted = f'"{word}"'
        if previous.startswith("-") and "=" not in previous and not word.startswith("-"):
            pieces[-1] += f" {quoted}"
        else:
            pieces.append(quoted)
    lines = [" "]
    for piece in pieces:
        if len(lines[-1]) + len(piece) >= _WIDTH and lines[-1].strip():
            lines.append(" ")
        lines[-1] += f" {piece}"
    return lines


def _space(draft: Draft) -> Iterator[str]:
    yield "space:"
    for name, parameter in draft.parameters.items():
        entries = ((key, write_value(value)) for key, value in parameter.range.items())
        line = f"  {write_key(name)}: {write_mapping(entries)}"
        about = _help(parameter.option)
        if draft.script.is_trainer and name == "warmup_steps" and "float" in parameter.range:
            about = "Below 1, this is a share of the training."
        yield f"{line}  # {about}" if about and len(line + about) + 4 <= _WIDTH else line
    yield ""
    yield "# The script's own values are the baseline. It runs first, and trains in full."
    yield "initial:"
    for position, (name, parameter) in enumerate(draft.parameters.items()):
        yield f"  {' ' if position else '-'} {write_key(name)}: {write_value(parameter.baseline)}"


def _help(option: Option) -> str:
    """Return the first sentence of an option's help, unless it only repeats the name."""
    text = re.split(r"\. |\((?:default|type)|%\(", " ".join(option.help.split()))[0].strip(" .(")
    says_more = set(re.findall(r"[a-z]+", text.lower())) - {"the", *option.name.split("_")}
    return printable(Redactor(()).text(text)) if says_more else ""


def _objectives(draft: Draft) -> Iterator[str]:
    if not draft.objectives:
        yield "# Name the metric that the script prints or logs. Use `maximize` if more is better."
        yield "# minimize: val_loss"
    # The first objective is the score, so its key comes first.
    for goal in dict.fromkeys(each.goal for each in draft.objectives):
        objectives = [each for each in draft.objectives if each.goal == goal]
        names = [write_key(each.metric) for each in objectives]
        why = f"  # This is a guess: {objectives[0].evidence}." * bool(objectives[0].evidence)
        yield f"{goal}: {write_sequence(names) if names[1:] else names[0]}{why}"
    if len(draft.objectives) == 1 and draft.objectives[0].is_noisy:
        yield "score: mean  # One episode's return is noisy, so trials are ranked by their mean."


def _limits() -> Iterator[str]:
    yield f"trials: {_TRIALS}"
    yield "max_steps: auto  # The length of a training is learned from the trials that finish."


def _rest(draft: Draft) -> Iterator[str]:
    """List the options that are not tuned, with those that may be worth tuning first."""
    used = {parameter.option for parameter in draft.parameters.values()} | draft.fixed.keys()
    groups: dict[str, list[str]] = {heading: [] for heading in _HEADINGS}
    for option in draft.script.options:
        is_hydras = re.fullmatch(r"_\w+_", option.name)  # Such as _target_.
        if option not in used and not is_hydras and "deprecated" not in option.help.lower():
            group, entry = _listed(option)
            groups[group].append(entry)
    groups["Others"] = _collapsed(groups["Others"])
    if any(groups.values()):
        yield "# The script has these other options. To tune one, add it to `command` and `space`."
    for heading, entries in groups.items():
        if entries:
            yield from _comment(f"{heading}: {' '.join(entries)}")


def _listed(option: Option) -> tuple[str, str]:
    """Return the group that an option is listed in, and its entry there."""
    flag, value = option.flag, option.value
    if _NOT_HYPERPARAMETERS.search("_".join(option.path)) or _PRIVATE_NAME.search(option.name):
        return "Others", flag
    if isinstance(value, bool) or option.type == "switch":
        return "Switches", flag
    if option.number is not None:
        return "Numbers", f"{flag}={value}"
    if isinstance(value, str) and _SHORT_WORD.fullmatch(value):
        others = [choice for choice in option.choices if choice != value]
        shown = [value, *others[:3], *["..."] * bool(others[3:])]
        return "Choices", f"{flag}={'|'.join(shown)}"
    return "Unset" if value is None and option.type != "other" else "Others", flag


def _collapsed(flags: list[str]) -> list[str]:
    """Replace three or more flags that begin with the same word by one, such as `--hub_*`."""
    starts = [re.sub(r"(?<=[a-z0-9][._-]).*", "*", flag) for flag in flags]
    shown = (s if starts.count(s) >= 3 else flag for s, flag in zip(starts, flags, strict=True))
    return list(dict.fromkeys(shown))
