"""The command line.

`--help` has to be quick, so a module that declares commands imports numpy, pydantic and rich only
inside them. `app.py` lists the commands, and `data.py` alone knows where their data comes from.
"""

from rpki_supervisor.service.cli.app import main

__all__ = ["main"]
