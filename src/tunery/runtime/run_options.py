"""Records the options that `tunery confirm` needs to run a sweep again, without any secret."""

import os
from collections.abc import Mapping

from tunery.model.options import Options
from tunery.model.secrets import MASK, Redactor, has_credential, is_secret, secrets_in
from tunery.model.spec import RunOptions
from tunery.model.user_values import plain
from tunery.model.values import Json

_SHORTEST_SECRET = 8


def run_options_of(options: Options) -> RunOptions:
    """Return what the record keeps of the options that the rest of the spec lacks."""
    arguments = options.executor.arguments
    if arguments:
        arguments = Redactor(secrets_in(os.environ)).value(plain(arguments, lambda _: MASK))
    return RunOptions(
        executor={name: _hidden(name, value) for name, value in arguments.items()},
        listen=options.listen,
        reuse=options.reuse,
        has_stop_function=callable(options.stop),
        callbacks=len(options.callbacks),
    )


def _hidden(name: str, value: Json) -> Json:
    """Mask credentials, and the value of each variable that is long enough to be one."""
    if isinstance(value, Mapping) and name.startswith("env"):
        return {
            key: MASK if is_secret(key) or len(str(item)) >= _SHORTEST_SECRET else item
            for key, item in value.items()
        }
    if isinstance(value, Mapping):
        return {key: _hidden(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hidden(name, item) for item in value]
    return MASK if isinstance(value, str) and has_credential(name, value) else value
