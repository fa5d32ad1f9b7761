"""transformers' server, with a loader that keeps a checkpoint packed."""

from typing import Any
from unittest import mock

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

from qmoe.cli._console import note
from qmoe.hf import QmoeConfig
from qmoe.layers import QuantModule


class PackedLoader(model_manager.ModelLoader):  # type: ignore[misc]
    """The model lives in a process of its own, which imports `qmoe.hf` to unpickle this."""

    mmap = False

    def __init__(self, **options: Any) -> None:
        if options.get("quantization"):
            raise ValueError("--quantization: is bitsandbytes'; serve a folder from qmoe quantize")
        super().__init__(**options)

    def get_quantization_config(self) -> QmoeConfig:
        return QmoeConfig(mmap=self.mmap)

    def load_model_and_processor(self, *args: Any, **options: Any) -> Any:
        model, processor = super().load_model_and_processor(*args, **options)
        schemes = [str(m.scheme) for m in model.modules() if isinstance(m, QuantModule)]
        if schemes:
            how = ", ".join(sorted(set(schemes))) + (", and mapped" if self.mmap else "")
            note(f"qmoe: {len(schemes)} layers are packed, as {how}")
        else:
            note("warning: the model has no packed layers; qmoe quantize makes a folder that has")
        return model, processor


class MappedLoader(PackedLoader):
    mmap = True


def run_server(arguments: list[str], mmap: bool) -> None:
    with mock.patch.object(model_manager, "ModelLoader", MappedLoader if mmap else PackedLoader):
        app(["serve", *arguments], prog_name="qmoe")
