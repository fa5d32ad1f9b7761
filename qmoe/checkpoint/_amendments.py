"""What a decoder's tensors say about it that config.json does not."""

from dataclasses import replace

from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._matrix import Matrix, equal_weights
from qmoe.checkpoint._stacks import Names, locate
from qmoe.layers import Linear
from qmoe.models import Decoder, DecoderConfig, can_add_bias


def amended_config(model: Decoder, files: Checkpoint, names: Names) -> DecoderConfig:
    """The config of `model`, which may be on the meta device, changed to fit the tensors."""
    config, modules = model.config, dict(model.named_modules())
    if config.tie_embeddings and _has_own_head(config, files, names):
        config = replace(config, tie_embeddings=False)
        modules["lm_head"] = Linear(config.hidden_size, config.vocab_size, False, "meta")
    if not (files.reader and files.reader.adds_biases):
        return config

    def is_stored(name: str) -> bool:
        # Some recipes give every norm zeros, which would only cost time. qmoe's own are meant.
        return name in files and (files.method == "qmoe" or bool(files.read_finite(name).any()))

    lacking = (path for path, layer in modules.items() if can_add_bias(path, layer))
    added = tuple(path for path in lacking if any(map(is_stored, names(f"{path}.bias"))))
    return replace(config, added_biases=added)


def _has_own_head(config: DecoderConfig, files: Checkpoint, names: Names) -> bool:
    """transformers and vLLM use a stored head that differs from the embedding, tied or not."""
    head = locate(files, names("lm_head"))
    table = locate(files, names("embed_tokens"), kind="Embedding")
    if not (head and table):
        return False
    shape = config.vocab_size, config.hidden_size
    ours, theirs = Matrix(files, head, shape, head.has("bias")), Matrix(files, table, shape, False)
    if ours.scheme != theirs.scheme:
        return True
    (weight, bias), (other, _) = next(ours.read()), next(theirs.read())
    # Both ways round, since each rounds the second to the dtype of the first.
    same = equal_weights(weight, other) and equal_weights(other, weight)
    return not same or (bias is not None and bool(bias.any()))
