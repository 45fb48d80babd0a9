"""Makes the rest of a program's imports of Ray give Tunery's names. Import it as the first line.

Ray need not be installed. If it is, the `ray` executor still reaches it, from a process of its own.
"""

from tunery.model.errors import TuneryError
from tunery.tune._aliases import install

if not install():
    raise TuneryError(
        "the real Ray has been imported already. Make `import tunery.ray` the program's first "
        "line. In a notebook, then restart the kernel."
    )
