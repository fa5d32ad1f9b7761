"""Expert parallelism on torch.distributed: each process holds a share of every layer's experts."""

from qmoe.distributed._experts import ParallelExperts
from qmoe.distributed._parallel import ExpertParallel
from qmoe.distributed._ranks import ParallelError

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.distributed._description import describe

__all__ = ["ExpertParallel", "ParallelError", "ParallelExperts"]
