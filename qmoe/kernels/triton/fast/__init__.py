"""The matmuls for bf16 activations, on weights in their plain layout.

Weights are loaded as 16-bit words. A few packed instructions turn each word into two or four bf16
*planes*, and each plane meets its own plane of the activations, so that nothing changes its layout
inside the loop. Group scales multiply the planes, so the sums stay on the tensor cores.
"""

from qmoe.kernels.triton.fast._experts import Network, answer, empty_answers, network_of
from qmoe.kernels.triton.fast._linear import MOST_TOGETHER, Projection, matmul, matvec
from qmoe.kernels.triton.fast._transposed import transposed_matmul
from qmoe.kernels.triton.fast._weights import Form, form_of, matrices_of

__all__: list[str] = []
