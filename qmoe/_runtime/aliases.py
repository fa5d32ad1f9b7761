"""Type aliases."""

import os
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]


Progress = Callable[[int, int], None]  # called with how much is done, and how much there is


PathLike = str | os.PathLike[str]
