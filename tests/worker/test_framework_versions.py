"""The refusal of frameworks that are too old."""

from types import SimpleNamespace

import pytest

from tunery.integrations._versions import require_supported
from tunery.model.errors import InputError


def test_only_an_older_release_is_refused():
    for version in ("4.49.0", "4.100.0.dev0", "5.0.0rc1"):
        require_supported(SimpleNamespace(__name__="transformers", __version__=version))
    with pytest.raises(InputError, match=r"transformers 4\.49 or later, and 4\.5\.1 is installed"):
        require_supported(SimpleNamespace(__name__="transformers", __version__="4.5.1"))
