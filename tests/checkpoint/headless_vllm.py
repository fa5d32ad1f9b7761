"""vLLM's own Python without a GPU: it builds a model for an H100, and loads a folder into it.

Its compiled kernels are absent, so nothing is repacked for them, and the model cannot be run.
"""
# ruff: noqa: E402

import logging
import os
import sys
import tempfile
from unittest.mock import MagicMock

import torch

SCRATCH = tempfile.TemporaryDirectory()
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": SCRATCH.name,
    "VLLM_CONFIG_ROOT": SCRATCH.name,
    "CUDA_VISIBLE_DEVICES": "",  # with which vLLM imports Triton though it finds no driver
    "TRITON_INTERPRET": "1",
}
logging.disable(logging.WARNING)

for absent in (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    "vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90",
    "transformers.models.qwen2_vl.image_processing_qwen2_vl",  # these two need torchvision
    "transformers.models.qwen3_vl.video_processing_qwen3_vl",
):
    sys.modules[absent] = MagicMock()
torch.cuda.Stream = torch.cuda.Event = MagicMock
torch.ops._C = torch.ops._moe_C = MagicMock()  # so every compiled op is there, and says yes
torch.library.register_fake = MagicMock()

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


class H100(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    is_arch_support_pdl = is_pin_memory_available = classmethod(lambda cls: False)


vllm.platforms._current_platform = H100()

from vllm import config as configs
from vllm import distributed
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

registry._run_in_subprocess = lambda call: call()
sparse_attn_indexer.has_deep_gemm = lambda: True


def load(folder):
    """vLLM's model, in bf16. Parameters that the folder does not fill are NaN or zero."""
    described = configs.ModelConfig(
        str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=32,
    )
    config = configs.VllmConfig(
        model_config=described,
        device_config=configs.DeviceConfig("cpu"),
        load_config=configs.LoadConfig(use_tqdm_on_load=False),
    )
    with configs.set_current_vllm_config(config), set_default_torch_dtype(described.dtype):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{SCRATCH.name}/rank", 0, "gloo")
            distributed.ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, described).requires_grad_(False)
        for parameter in model.parameters():
            parameter.fill_(torch.nan if parameter.is_floating_point() else 0)
        with torch.no_grad():
            loader.load_weights(model, described)
    return model
