"""``--experts-device``."""

from unittest import mock

import qmoe
from qmoe.checkpoint import _load


def test_it_reaches_the_model_and_changes_no_answer(run, tiny_folder):
    command = "generate", tiny_folder, "--prompt=Hi", "--max-new-tokens=4"
    with mock.patch.object(_load, "offload_experts", wraps=qmoe.offload_experts) as offload:
        assert run(*command, "--experts-device=cpu")[:2] == (0, run(*command)[1])
    assert isinstance(offload.call_args.args[0], qmoe.models.Decoder)
