"""The cases that differ because the file does not show what the framework does, and what it lacks.

Any other difference fails the sweep.
"""

UNRECORDED: dict[str, str] = {}
