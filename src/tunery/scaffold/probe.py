"""Runs a script until it has parsed its arguments, writes its options as JSON, and exits.

`script.py` starts it as `python probe.py RESULT CALLS SCRIPT ARGS...`. CALLS is the number of
places in the script's source that start a parser. The script's Python may be older than Tunery's,
and may not have Tunery. So this file uses only the standard library and what the script imports.
"""

from __future__ import annotations

import argparse
import enum
import inspect
import json
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

# These limit the seconds that a script may spend outside imports and parsers.
_SECONDS_TO_FIRST_PARSER = 10.0
_SECONDS_TO_NEXT_PARSER = 2.0
_TICK = 0.05
_SETUP_MODULES = ("importlib", "_frozen_importlib", "jsonargparse", "hydra", "tyro", "typer")
_NOT_FINITE = ("inf", "-inf", "nan")
_SIDE_EFFECTS = ("os.mkdir", "os.remove", "os.rename", "subprocess.Popen", "socket.connect")


class _Probe:
    """Collects the options of the script's parsers, and ends the process."""

    def __init__(self, result: str, parser_calls: int, words: list[str]) -> None:
        self.words = words
        self.parser_calls = parser_calls
        self.options: dict[str, dict[str, Any]] = {}
        self.subcommands: list[str] = []
        self._result = os.open(result, os.O_WRONLY)
        self._has_parsed = False
        self._seconds_left = _SECONDS_TO_FIRST_PARSER
        self._ending = threading.Lock()

    def add(self, flags: list[str], value: Any, subcommand: str, **details: Any) -> None:
        """Record an option. `subcommand` is the word that it must follow, or is empty."""
        if isinstance(value, enum.Enum):
            value = value.name
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, (bool, int, float, str, type(None))) or str(value) in _NOT_FINITE:
            value, details["type"] = None, "other"
        details["choices"] = [str(choice) for choice in details.get("choices") or ()][:20]
        details["help"] = details["help"] if isinstance(details.get("help"), str) else ""
        option = {"flags": flags, "value": value, "subcommand": subcommand, **details}
        self.options[f"{subcommand} {flags[0]}"] = option

    def finish(self, parser: str, config: Any = None) -> NoReturn:
        """Write the options, and exit. `config` is the whole nested config, if there is one."""
        options = list(self.options.values())
        self._exit(parser=parser, options=options, subcommands=self.subcommands, config=config)

    def fail(self, problem: str, detail: str = "") -> NoReturn:
        self._exit(problem=problem, detail=detail)

    def await_next_parser(self) -> None:
        """Let the script go on, but only until it does something other than parsing."""
        self._has_parsed, self._seconds_left = True, _SECONDS_TO_NEXT_PARSER

    def stop(self, problem: str) -> NoReturn:
        """End a script that has gone past its parsers."""
        if self._has_parsed:
            self.finish("argparse")
        self.fail(problem)

    def watch(self) -> None:
        """Stop the script once it has spent its time. This runs in a thread of its own."""
        while self._seconds_left > 0:
            time.sleep(_TICK)
            if not _is_in(sys._current_frames().get(threading.main_thread().ident or 0)):
                self._seconds_left -= _TICK
        self.stop("busy")

    def audit(self, event: str, details: tuple[Any, ...]) -> None:
        """Stop a script that has parsed some arguments before it changes a file."""
        if self._has_parsed:
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in _SIDE_EFFECTS) and not _is_in(sys._getframe()):
                self.stop("busy")

    def _exit(self, **result: Any) -> NoReturn:
        with self._ending:
            os.write(self._result, json.dumps(result, default=str).encode())
            os._exit(0)  # An exception could be caught, and would run the script's cleanup.


def _is_in(frame: FrameType | None, packages: tuple[str, ...] = _SETUP_MODULES) -> bool:
    """Return True if the frame or any of its callers belongs to one of the packages."""
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in packages:
            return True
        frame = frame.f_back
    return False


def _hook_argparse(probe: _Probe) -> None:
    active: list[tuple[argparse.ArgumentParser, str]] = []
    remainders = [probe.words]

    def wrap(method: str) -> None:
        original = getattr(argparse.ArgumentParser, method)

        def parse(parser: Any, args: Any = None, namespace: Any = None) -> Any:
            caller = sys._getframe(1)
            is_library = "-packages" in caller.f_code.co_filename
            if _is_in(caller, ("jsonargparse", "hydra", "tyro")) or (
                is_library and "known" in method and _is_in(caller)
            ):
                return original(parser, args, namespace)
            if active:
                if all(parser is not other for other, _ in active):
                    active.append((parser, _subcommand_of(parser, active[-1][0], probe.words)))
                return original(parser, args, namespace)
            active.append((parser, ""))
            try:
                parsed = original(parser, args, namespace)
                values, rest = parsed if "known" in method else (parsed, [])
                _add_argparse(probe, active, values)
            finally:
                active.clear()
            if any(base.__name__ == "HfArgumentParser" for base in type(parser).__mro__):
                if rest and caller.f_locals.get("return_remaining_strings") is False:
                    probe.fail("rejected", f"unrecognized arguments: {' '.join(rest)}")
                probe.finish("transformers")
            # `parse_args([])` only collects the defaults, so the real call may be still to come.
            is_whole = "known" not in method and (args != [] or [] in remainders)
            if is_whole or (probe.parser_calls == 1 and not is_library):
                probe.finish("argparse")
            remainders.extend([rest] * ("known" in method))
            probe.await_next_parser()
            return parsed

        setattr(argparse.ArgumentParser, method, parse)

    for name in ("args", "known_args", "intermixed_args", "known_intermixed_args"):
        wrap(f"parse_{name}")


def _subcommand_of(parser: Any, parent: Any, words: list[str]) -> str:
    """Return the word that selected a subparser."""
    groups = [action for action in parent._actions if action.nargs == argparse.PARSER]
    names = [name for group in groups for name, each in group.choices.items() if each is parser]
    return next((word for word in words if word in names), "")


def _add_argparse(probe: _Probe, parsers: list[tuple[Any, str]], values: Any) -> None:
    probe.subcommands = [word for _, word in parsers if word]
    for parser, word in parsers:
        seen = set()
        for action in parser._actions:
            value = getattr(values, action.dest, None)
            if action.nargs == argparse.REMAINDER and value and not action.option_strings:
                probe.subcommands.append(value[0])  # Flags must come before this word.
            if not action.option_strings or action.dest in seen or not hasattr(values, action.dest):
                continue
            seen.add(action.dest)
            is_retired = action.help == argparse.SUPPRESS or getattr(action, "deprecated", False)
            probe.add(
                action.option_strings,
                value,
                word,
                type="switch" if action.nargs == 0 else getattr(action.type, "__name__", ""),
                choices=action.choices,
                help="deprecated" if is_retired else action.help,
            )


def _hook_transformers(probe: _Probe, module: Any) -> None:
    module.HfArgumentParser.parse_dict = lambda *_, **__: probe.fail("file")


def _hook_click(probe: _Probe, module: Any) -> None:
    original = module.Context.invoke

    def invoke(context: Any, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        if context.invoked_subcommand is not None:
            # A group's function may make folders. So it runs only if it sets defaults.
            code = getattr(inspect.unwrap(callback), "__code__", None)
            is_needed = code is not None and "default_map" in code.co_names
            return original(context, callback, *args, **kwargs) if is_needed else None
        contexts = [context]
        while contexts[0].parent is not None:
            contexts.insert(0, contexts[0].parent)
        probe.subcommands = [each.info_name for each in contexts[1:]]
        for each, word in zip(contexts, ["", *probe.subcommands]):  # noqa: B905
            _add_click(probe, each, word)
        return probe.finish("click")

    module.Context.invoke = invoke


def _add_click(probe: _Probe, context: Any, subcommand: str) -> None:
    for option in context.command.params:
        is_own = option.name in context.params and not option.name.endswith("_completion")
        if option.param_type_name != "option" or not is_own:
            continue
        value, kind = context.params[option.name], getattr(option, "type", None)
        bounds = [getattr(kind, end, getattr(option, end, None)) for end in ("min", "max")]
        is_retired = option.hidden or getattr(option, "deprecated", False)
        probe.add(
            option.opts,
            value,
            subcommand,
            type="switch" if option.is_flag else type(value).__name__,
            choices=getattr(kind, "choices", None),
            help="deprecated" if is_retired else option.help,
            bounds=[end if isinstance(end, (int, float)) else None for end in bounds],
        )


def _hook_tyro(probe: _Probe, module: Any) -> None:
    original = module.callable_with_args
    stack: list[tuple[Any, str | None]] = []

    # tyro calls this once for the whole command line, and from there for each nested part.
    def visit(f: Any, spec: Any, default: Any, values: Any, field_name_prefix: str) -> Any:
        word = stack[-1][1] if stack else ""
        if stack and all(spec is not child for child in stack[-1][0].child_from_prefix.values()):
            word = values.get(module._strings.make_subparser_dest(field_name_prefix))
            word = word if word in probe.words else None  # A default subcommand takes no flags.
            probe.subcommands += [word] if word else []
        stack.append((spec, word))
        result = original(f, spec, default, values, field_name_prefix=field_name_prefix)
        stack.pop()
        if word is not None:
            _add_tyro(probe, spec.args, values, word)
        if not stack:
            probe.finish("tyro")
        return result

    module.callable_with_args = visit


def _add_tyro(probe: _Probe, arguments: list[Any], values: Any, subcommand: str) -> None:
    for argument in arguments:
        lowered = argument.lowered
        flags = getattr(lowered, "name_or_flags", None) or [lowered.name_or_flag]
        if lowered.is_fixed() or not flags[-1].startswith("-") or lowered.dest not in values:
            continue
        given = values[lowered.dest]
        value = given if isinstance(given, bool) else argument.field.default
        if isinstance(given, list) and not lowered.action:
            value = lowered.instance_from_str(given)
        about = argument.field.helptext
        probe.add(
            list(flags),
            value,
            subcommand,
            type="switch" if lowered.action else "int" if lowered.metavar == "INT" else "",
            choices=lowered.choices,
            help=about() if callable(about) else about,
        )


def _hook_jsonargparse(probe: _Probe, module: Any) -> None:
    original = module.ArgumentParser.parse_args
    depth = 0

    def parse_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if depth:
            return original(parser, *args, **kwargs)
        depth += 1
        config, word = original(parser, *args, **kwargs), ""
        while True:
            group = getattr(parser, "_subcommands_action", None)
            _add_jsonargparse(probe, parser, config, word, group.choices if group else ())
            if not group or not config.get(group.dest):
                probe.finish("jsonargparse", json.loads(parser.dump(config, format="json")))
            word = config[group.dest]
            probe.subcommands.append(word)
            parser, config = group.choices[word], config[word]

    module.ArgumentParser.parse_args = parse_args


def _add_jsonargparse(probe: _Probe, parser: Any, config: Any, word: str, skipped: Any) -> None:
    # A dump leaves out the targets of links, which the command line can't set.
    dumped = dict(_leaves(json.loads(parser.dump(config, format="json"))))
    actions = {action.dest: action for action in parser._actions}
    for key, value in config.items():
        action = actions.get(key)
        is_positional = action is not None and not action.option_strings
        if is_positional or key.partition(".")[0] in skipped or key.endswith("class_path"):
            continue
        if key in dumped or (value is None and action is not None):
            flags = [f"--{key}", f"--{key.replace('.init_args.', '.')}"]
            probe.add(
                list(action.option_strings) if action else flags,
                dumped.get(key),
                word,
                type="int" if getattr(action, "_typehint", None) is int else "",
                help=getattr(action, "help", ""),
            )


def _leaves(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _hook_hydra(probe: _Probe, module: Any) -> None:
    def run(hydra: Any, config_name: Any, task_function: Any, overrides: Any, **_: Any) -> None:
        from omegaconf import OmegaConf

        composed = hydra.compose_config(config_name, overrides, run_mode=module.RunMode.RUN)
        config: Any = OmegaConf.to_container(composed, resolve=False)
        del config["hydra"]
        if missing := [key for key, value in _leaves(config) if value == "???"]:
            probe.fail("rejected", f"these values are required: {', '.join(missing)}")
        for key, value in _leaves(config):
            # A value that refers to another one follows it, so only the other one is set.
            if not (isinstance(value, str) and "${" in value):
                probe.add([key], value, "")
        probe.finish("hydra", config)

    module.Hydra.run = run
    module.Hydra.multirun = lambda *_, **__: probe.fail("multirun")


def _hook_torch(probe: _Probe, module: Any) -> None:
    module.backward = lambda *_, **__: probe.stop("trains")


_HOOKS: dict[str, Callable[[_Probe, Any], None]] = {
    "click.core": _hook_click,
    "typer._click.core": _hook_click,  # Newer versions of Typer have their own copy of Click.
    "tyro._calling": _hook_tyro,
    "jsonargparse": _hook_jsonargparse,
    "hydra._internal.hydra": _hook_hydra,
    "transformers.hf_argparser": _hook_transformers,
    "torch.autograd": _hook_torch,
}


class _HookingFinder:
    """Applies a module's hook as soon as the script has imported that module."""

    def __init__(self, probe: _Probe) -> None:
        self._probe = probe

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS:
            return None
        finders = [each for each in sys.meta_path if each is not self]
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in finders)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                try:
                    _HOOKS[name](self._probe, module)
                except AttributeError:
                    self._probe.fail("version", name.partition(".")[0])

            spec.loader.exec_module = exec_module
        return spec


def main() -> None:
    result, calls, script, *words = sys.argv[1:]
    probe = _Probe(result, int(calls), words)
    sys.argv = [script, *words]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.meta_path.insert(0, _HookingFinder(probe))
    _hook_argparse(probe)
    sys.addaudithook(probe.audit)
    threading.Thread(target=probe.watch, daemon=True).start()
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as error:
        if error.code:
            sys.stdout.flush()
            sys.stderr.flush()
            probe.fail("rejected", error.code if isinstance(error.code, str) else "")
    except ImportError as error:
        probe.fail("import", f"{error} (in {sys.executable})")
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        probe.fail("raised", f"{place.filename}:{place.lineno}: {type(error).__name__}: {error}")
    probe.stop("ended")


if __name__ == "__main__":
    main()
