"""A command as the target."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tunery.formats.base_config import BaseConfig
from tunery.formats.digests import digest
from tunery.model.code import FILE, short_hash
from tunery.model.commands.command import Command
from tunery.model.commands.placeholders import CommandLine
from tunery.model.commands.words import without_env
from tunery.model.configs import flatten
from tunery.model.errors import InputError, under
from tunery.model.options import Options
from tunery.model.secrets import Redactor
from tunery.model.spaces.space import Space
from tunery.targets.functions import missing_file
from tunery.targets.named import NamedFiles
from tunery.targets.prepared import Prepared, homes_of, own_import_path, without_homes
from tunery.targets.recipes import command_recipe
from tunery.targets.sources import Sources
from tunery.worker.commands.runner import CommandRunner

_KEY = ("command",)
_SCRIPT = re.compile(r"[^-{][^{=\n]*\.(py|sh|bash|R|r|jl|js|mjs|ts|rb|pl|lua|awk|php|m|jar|ipynb)")
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*|(ba|da|z)?sh|node|Rscript|julia|ruby|perl|torchrun")


def check_command(command: Command, space: Space, options: Options) -> CommandLine:
    """All that can be checked without the program."""
    line = CommandLine(command, os.environ, space.names, space.groups, space.paths)
    # Only a value shows whether a format such as {lr:d} suits its parameter.
    if space.allows(sample := space.complete({}, [0.5] * space.dimensions)):
        line.render(flatten(sample, space.paths), {"dir": "."}, os.environ)
    has_end = options.max_steps or options.length
    if not has_end and (unset := line.uses & {"trial.max_steps", "trial.until"}):
        raise InputError(f"{{{min(unset)}}} would have no value. Set `max_steps`.", _KEY)
    if "trial.until" in line.uses and (options.resources or {}).get("replicas", 1) != 1:
        raise InputError(
            "replicas can't be started anew at each {trial.until}. Have the script run to "
            "{trial.max_steps}, and save through tn.report or `checkpoints`.",
            _KEY,
        )
    for name, source in command.metrics.items():
        if "{" not in source.get("file", "{") and options.workers != 1:
            raise InputError(
                "trials that run at once would all write to this file. Have the script write "
                "under {trial.dir}, or set `workers: 1`.",
                ("metrics", name, "file"),
            )
    return line


def read_base_config(command: Command, space: Space, directory: Path) -> BaseConfig | None:
    if command.base_config is None:
        return None
    with under("base_config"):
        return BaseConfig.read(directory / os.path.expanduser(command.base_config), space.paths)


def prepare_command(command: Command, space: Space, options: Options, directory: Path) -> Prepared:
    line = check_command(command, space, options)
    if not command.shell:
        _check_program(without_env(line.words), command, directory)
    base = read_base_config(command, space, directory)
    code = _Code(command, line, directory, base)
    words = [str(command.command)] if command.shell else [*line.words, *command.env.values()]
    import_path = command.env.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    named = NamedFiles(words, directory, import_path)
    return Prepared(
        name=code.name,
        key=_KEY,
        code=lambda: code.hash,
        parts=code.parts | named.parts(),
        runner=lambda _: CommandRunner(
            command,
            line,
            space.paths,
            reads_output=bool(command.metrics) or not code.calls_report,
            config_suffix=base.suffix if base else ".json",
            patch_config=base.patched if base else None,
            named=named.names,
        ),
        import_path=own_import_path(),
        directory=directory,
        secrets=line.secrets,
        recipe=command_recipe(command, line.secrets, code.uses_tunery or bool(command.capture)),
    )


def _check_program(words: Sequence[str], command: Command, directory: Path) -> None:
    program = words[0]
    if "{" in program or "{" in command.env.get("PATH", ""):
        return
    if "/" in program:
        if not (directory / program).is_file():
            raise InputError(missing_file(directory / program), _KEY)
        if not os.access(directory / program, os.X_OK):
            mend = f"Run `chmod +x {program}`, or put its interpreter before it."
            raise InputError(f"{program} is not executable. {mend}", _KEY)
    elif not shutil.which(program, path=command.env.get("PATH")):
        if (directory / program).is_file():
            mend = f"Write ./{program}, or put its interpreter before it."
        else:
            mend = "Install it, activate its environment, or give its full path."
        raise InputError(f"the program {program!r} is not on PATH. {mend}", _KEY)
    script = next((word for word in words[1:] if word != "-u"), "")
    is_interpreted = _INTERPRETER.fullmatch(Path(program).name) and _SCRIPT.fullmatch(script)
    if is_interpreted and not (directory / script).is_file():
        raise InputError(missing_file(directory / script), _KEY)


class _Code:
    """A command's settings, and the scripts among its own words."""

    def __init__(
        self, command: Command, line: CommandLine, directory: Path, base: BaseConfig | None
    ) -> None:
        words, folders = list(without_env(line.words)), [directory]
        if command.shell:
            words, folders = _follow_cd(words, directory)
        is_interpreted = bool(words and _INTERPRETER.fullmatch(Path(words[0]).name))
        named = [word for word in words if _SCRIPT.fullmatch(word)]
        if words and "/" in words[0] and not is_interpreted:
            named.insert(0, words[0])
        found = [(w, f / w) for w in named for f in folders if os.path.isfile(f / w)]
        own = [word for word, _ in found]

        scripts = list(dict.fromkeys(file for _, file in found))
        runs_module = is_interpreted and "-m" in words[1:-1]
        module = words[words.index("-m") + 1] if runs_module else None
        self.name = Path(own[0]).name if own else module or Path(*words[:1]).name

        def settings(shown: Callable[[str], str]) -> str:
            arguments = [shown(w) if w in own else w for w in words[1 if is_interpreted else 0 :]]
            given = (command.command if command.shell else arguments, command.args, command.env)
            # A renewed secret is no edit.
            return Redactor(line.secrets).known(str((*given, command.metrics, command.step_metric)))

        # A script counts by its path or by its text, so that it may be either edited or moved.
        texts = {word: digest(FILE, word, _contents(file)) for word, file in found}
        forms = (settings(str), without_homes(settings(texts.__getitem__), homes_of(directory)))
        self.parts = {"command": " ".join(short_hash(ascii(form).encode()) for form in forms)}
        base_text = _contents(base.path) if base else b""
        self.parts["base config"] = digest(FILE, str(base.path) if base else "", base_text)

        sources = Sources([str(folder) for folder in (*(s.parent for s in scripts), *folders)])
        if module:
            scripts += filter(None, map(sources.locate, (module, f"{module}.__main__")))
        for script in scripts:
            if script.suffix == ".py":
                sources.add_file(script, is_script=True)
        self.calls_report, self.uses_tunery = sources.calls_report, sources.imports_tunery
        others = [_contents(script) for script in scripts if script.suffix != ".py"]
        text = settings(lambda word: Path(word).name).encode(errors="replace")
        self.hash = short_hash(text, base_text, sources.fingerprint, *others)


def _follow_cd(words: Sequence[str], directory: Path) -> tuple[list[str], list[Path]]:
    """A shell command's words without its `cd`s, and the folders it may be in, the latest first."""
    others, folders = [], [directory]
    remaining = iter(words)
    for word in remaining:
        if word in ("cd", "pushd"):
            place = os.path.expanduser(next(remaining, "."))
            # From any of them: an earlier `cd` may have been in a subshell.
            reached = (Path(os.path.normpath(folder / place)) for folder in folders)
            folders = list(dict.fromkeys([*filter(os.path.isdir, reached), *folders]))
        else:
            others.append(word)
    return others, folders


def _contents(file: Path) -> bytes:
    with suppress(OSError):
        return file.read_bytes()
    return b""
