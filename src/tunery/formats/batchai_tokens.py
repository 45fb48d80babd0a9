"""Batch AI's `PARAM_X` tokens: finding them, and writing them as native placeholders."""

import re
from collections.abc import Callable, Mapping, Sequence

from tunery.command.shell import assignments, simple_commands
from tunery.formats.batchai_parameters import ParameterSpec
from tunery.model.errors import InputError, under, unknown
from tunery.model.values import Config, Json

PREFIX = "PARAM_"

# A whole word, and not a shell's variable.
_TOKEN = re.compile(rf"(?<![\w$])(?<!\$\{{){PREFIX}\w+", re.ASCII)
_SET = re.compile(rf"\b{PREFIX}\w+=", re.ASCII)
_BRACED = re.compile(rf"(?<!\$)\{{({PREFIX}\w+)\}}", re.ASCII)


class Tokens:
    """Each token of a sweep, and the path of its value in a config."""

    def __init__(self, specs: Sequence[ParameterSpec]) -> None:
        self._paths: dict[str, tuple[str, ...]] = {}
        for place, spec in enumerate(specs):
            name = spec.parameter_name
            for path in [(name,), *((name, key) for key in spec._keys())]:
                if (token := PREFIX + "__".join(path)) in self._paths:
                    raise InputError(
                        f"two parameters would be {token}. Rename one.", (place, "parameter_name")
                    )
                self._paths[token] = path

    def check(self, token: str) -> None:
        if token not in self._paths:
            raise InputError(unknown("token", token, self._paths))

    def values(self, config: Config) -> dict[str, Json]:
        return {
            token: config[name][key[0]] if key else config[name]
            for token, (name, *key) in self._paths.items()
        }

    def replaced(self, text: str, text_of: Callable[[str], str], is_script: bool = False) -> str:
        """In one pass, so that a value is never taken for a token."""
        names_set = set()
        if is_script and _SET.search(text):
            names_set = {w.start for words in simple_commands(text) for w in assignments(words)}

        def replacement(token: re.Match[str]) -> str:
            if token.start() in names_set:
                return token[0]
            self.check(token[0])
            return text_of(token[0])

        return _TOKEN.sub(replacement, text)

    def native_settings(self, settings: Mapping[str, Json]) -> dict[str, Json]:
        """A command's `command`, `env` and `metrics`, with placeholders for their tokens."""
        # Whole parameters are in a command's environment in any case.
        members = {token: self._placeholder(token) for token, p in self._paths.items() if p[1:]}
        native: dict[str, Json] = {}
        for name in ("command", "env"):
            if name in settings:
                with under(name):
                    is_script = name == "command" and bool(settings.get("shell"))
                    native[name] = self._rewritten(settings[name], is_script)
        if members and isinstance(env := native.get("env", {}), dict):
            native["env"] = members | env
        if isinstance(metrics := settings.get("metrics"), Mapping):
            with under("metrics"):
                native["metrics"] = {name: self._source(each) for name, each in metrics.items()}
        return native

    def _source(self, source: Json) -> Json:
        has_file = isinstance(source, dict) and "file" in source
        return source | {"file": self._rewritten(source["file"])} if has_file else source

    def _rewritten(self, value: Json, is_script: bool = False) -> Json:
        if isinstance(value, Mapping):
            return {name: self._rewritten(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._rewritten(item) for item in value]
        if not isinstance(value, str):
            return value
        if braced := _BRACED.search(value):
            raise InputError(f"{braced[0]} is a token in braces. Write {braced[1]} alone.")
        return self.replaced(value, self._placeholder, is_script)

    def _placeholder(self, token: str) -> str:
        return f"{{{'.'.join(self._paths[token])}}}"


class Substitution:
    """Stands for a parameter's value in a template. As text it is the token, such as PARAM_LR."""

    def __init__(self, parameter_name: str) -> None:
        self.parameter_name = parameter_name

    def __getitem__(self, key: str) -> "Substitution":
        """One member of a `DictParameter`."""
        if not isinstance(key, str):
            raise TypeError(f"{self} is a placeholder, whose keys are text. Did you mean str()?")
        return Substitution(f"{self.parameter_name}__{key}")

    def __str__(self) -> str:
        return PREFIX + self.parameter_name

    __repr__ = __str__
