"""`tunery schema`: a JSON Schema of native sweep files, for editors.

Names, defaults and most descriptions come from the code that reads the files. What that code
doesn't state is in tables here, and tests/cli/test_json_schema.py fails when one falls behind.
"""

from argparse import Namespace

from tunery.cli.json_schema.settings import sweep_file_schema
from tunery.cli.output import print_json


def schema(arguments: Namespace) -> int:
    print_json(sweep_file_schema())
    return 0
