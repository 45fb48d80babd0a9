import sys

import pytest


@pytest.fixture
def tune():
    """The package, without the aliases that importing it installs for the whole process."""
    from tunery import tune
    from tunery.tune import _aliases

    if _aliases.are_installed():
        sys.meta_path.remove(_aliases._finder)
    return tune
