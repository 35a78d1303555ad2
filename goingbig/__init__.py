"""goingbig: what you can train on the accelerators you have, with proof.

The names below are the whole public Python API. Everything else, here and in the packages
`planner`, `launch`, `sweeps` and `reports`, is internal and may change.
"""

from goingbig.api import check, devices, frame, plan
from planner.errors import InputError

__all__ = ["InputError", "check", "devices", "frame", "plan"]
