"""Runs an Optuna program with Tunery's search, and records each study as a sweep.

```python
import tunery.optuna as optuna

study = optuna.create_study()
study.optimize(lambda trial: (trial.suggest_float("x", -10, 10) - 2) ** 2, n_trials=20)
print(study.best_params)
```

Only `create_study` and `load_study` are Tunery's. Every other name and submodule is Optuna's own.
The import holds for all of the program's own files, also where they import Optuna again.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from tunery.model.errors import not_installed

if find_spec("optuna") is None:
    raise ModuleNotFoundError(str(not_installed("Optuna", "optuna")), name="optuna")

import optuna as _optuna

import tunery.optuna.study as study  # noqa: F401
from tunery.optuna._aliases import alias_submodules
from tunery.optuna._redirecting import redirect
from tunery.optuna._study import create_study as create_study
from tunery.optuna._study import load_study as load_study

if TYPE_CHECKING:
    from optuna import *  # type: ignore[assignment, no-redef]  # noqa: F403
else:
    __all__ = list(_optuna.__all__)

    def __getattr__(name: str) -> object:
        return getattr(_optuna, name)

    def __dir__() -> list[str]:
        return dir(_optuna)


alias_submodules(__name__)
redirect()
