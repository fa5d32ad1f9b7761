"""Writes the samples of a new format version: python tests/samples/make.py tests/samples/v8

Samples of earlier versions are what users have on disk. They are never written again.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import qmoe
from qmoe import layers

INPUT_IDS = torch.tensor([[3, 1, 4, 1, 5, 9]])


class OwnModel(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 32), nn.Linear(32, 12, bias=False)
        self.attention, self.norm = layers.RotaryAttention(32, 4, 1, bias=True), layers.RMSNorm(32)
        self.moe = layers.MoEBlock(
            layers.TopKRouter(32, 3, 2), layers.GroupedExperts(3, 32, 8), layers.SwiGLUMLP(32, 8)
        )
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        x = x + self.attention(x)
        return self.head(self.norm(x + self.moe(x)))


class LoneLayers(nn.Module):
    """The layers that OwnModel lacks."""

    def __init__(self):
        super().__init__()
        self.ascend = layers.LinearWeightQuant(1, 8, antiquant_offset=True)
        self.swiglu = layers.SwiGLUQuant(4, num_groups=2, dynamic=False)
        self.grouped = layers.QuantGroupedLinear(2, 4, 3, bias=True, scheme="w4a8-asym")

    def forward(self, input_ids):
        ends = torch.tensor([2, 6])
        codes, scale = self.swiglu(self.ascend(input_ids.T / 100), ends)
        return self.grouped(codes, ends, scale)


class SparseModel(nn.Module):
    """Indexer attention, and the weight formats that OwnModel lacks."""

    def __init__(self):
        super().__init__()
        sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "index_head_dim", "hidden_size"), 8)
        sizes |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 4)
        config = layers.IndexerAttentionConfig(
            num_attention_heads=2, index_n_heads=4, index_topk=3, **sizes
        )
        self.embedding, self.attention = (
            nn.Embedding(12, 8),
            layers.QuantIndexerAttention(config, None),
        )
        self.fp8, self.mxfp4 = (nn.Sequential(nn.Linear(8, 8)) for _ in range(2))
        self.ascend = layers.LinearWeightQuant(8, 8, weight_dtype=qmoe.npu.hifloat8)

    def forward(self, input_ids):
        return self.ascend(self.mxfp4(self.fp8(self.attention(self.embedding(input_ids)))))


class OtherExperts(nn.Module):
    """Experts that are not SwiGLU."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(12, 8)
        self.blocks = nn.Sequential(
            *(
                layers.MoEBlock(layers.TopKRouter(8, 2, 2), layers.GroupedExperts(2, 8, 4, **kind))
                for kind in ({"activation": "gelu"}, {"activation": "relu2", "gated": False})
            )
        )

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        return torch.cat([block(x) for block in self.blocks])


def write_other_experts(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    qmoe.quantize(model := OtherExperts(), "w8a16", skip="blocks.0")
    qmoe.save_weights(model, folder / "weights.safetensors")
    outputs = {"weights": model(INPUT_IDS).detach()}
    for parameter in qmoe.add_lora(model, 1):
        parameter.data.normal_(std=0.3)
    qmoe.save_lora(model, folder / "lora.safetensors")
    save_file(outputs | {"lora": model(INPUT_IDS).detach()}, folder / "outputs.safetensors")


def write_some_projections(folder):
    """Adapters on only some of the experts' projections, for the model of the first version."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model = qmoe.load(Path(__file__).parent / "v1/folder")
    for parameter in qmoe.add_lora(model, 1, targets=["*.gate_proj", "*.down_proj"]):
        parameter.data.normal_(std=0.3)
    qmoe.save_lora(model, folder / "lora.safetensors")
    save_file({"lora": model(INPUT_IDS).detach()}, folder / "outputs.safetensors")


def write_travelling_adapters(folder):
    """Adapters under the checkpoint's names, one of them on a router, in both formats."""
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model = qmoe.load(Path(__file__).parent / "v1/folder")
    qmoe.add_lora(model, 1, targets=["*.q_proj", "*.experts"])
    block = model.layers[0].mlp
    block.router = layers.LoRARouter(block.router, 2, 3.0)
    for name, parameter in model.named_parameters():
        if name.endswith(("_A", "_B")):
            parameter.data.normal_(std=0.3)
    qmoe.save_lora(model, folder / "lora.safetensors")
    qmoe.save_lora(model, folder / "peft", format="peft")
    save_file({"lora": model(INPUT_IDS).detach()}, folder / "outputs.safetensors")


def write_rounded_activations(folder, scheme, overrides):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 2}
    config = qmoe.models.DecoderConfig(vocab_size=12, num_experts=2, top_k=2, **sizes)
    qmoe.quantize(model := qmoe.models.Decoder(config), scheme, overrides=overrides)
    qmoe.save(model, folder / "folder")
    qmoe.save_weights(model, folder / "weights.safetensors")
    save_file({"logits": model(INPUT_IDS).detach()}, folder / "outputs.safetensors")


def write_tables(folder):
    others = {"*.o_proj": "w4a8-table", "*.experts.down_proj": "w2a8"}
    write_rounded_activations(folder, "w3a8", others)


def write_for_mapping(folder):
    """One layer's experts are packed, and the other's are in float."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 2, "num_heads": 2}
    config = qmoe.models.DecoderConfig(vocab_size=12, num_experts=2, top_k=2, **sizes)
    model = qmoe.models.Decoder(config).requires_grad_(False)
    qmoe.quantize(model, "w4a8", skip="layers.1.mlp")
    qmoe.save(model, folder / "folder", target="mmap")
    save_file({"logits": model(INPUT_IDS)}, folder / "outputs.safetensors")


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 4}
    config = qmoe.models.DecoderConfig(
        vocab_size=12, num_experts=3, top_k=2, tie_embeddings=True, **sizes
    )
    models = {"folder": qmoe.models.Decoder(config), "weights": OwnModel(), "state": LoneLayers()}
    qmoe.quantize(models["folder"], "w4a8")
    qmoe.save(models["folder"], folder / "folder")
    qmoe.quantize(models["weights"], "w4a16-asym")
    qmoe.save_weights(models["weights"], folder / "weights.safetensors")
    for parameter in models["state"].parameters():
        parameter.random_(1, 9)
    save_file(models["state"].state_dict(), folder / "state.safetensors")

    sparse = models["sparse"] = SparseModel()
    for part, scheme in ((sparse.attention, "hif8"), (sparse.fp8, "fp8"), (sparse.mxfp4, "mxfp4")):
        qmoe.quantize(part, scheme)
    sparse.ascend.weight.random_(8, 32)
    qmoe.save_weights(sparse, folder / "sparse.safetensors")
    models["lora"] = qmoe.load(folder / "folder")
    for parameter in qmoe.add_lora(models["lora"], 1, targets=["*.experts", "*.o_proj"]):
        parameter.data.normal_(std=0.3)
    qmoe.save_lora(models["lora"], folder / "lora.safetensors")

    outputs = {name: model(INPUT_IDS).detach() for name, model in models.items()}
    save_file(outputs, folder / "outputs.safetensors")
    write_folders(folder / "folders")
    write_other_experts(folder / "experts")
    write_rounded_activations(folder / "fp8", "fp8a8", {"*.o_proj": "fp8"})
    write_rounded_activations(folder / "fp4", "mxfp4a8", {"*.o_proj": "nvfp4a8-token"})
    write_tables(folder / "tables")
    write_some_projections(folder / "targets")
    write_travelling_adapters(folder / "adapters")
    write_for_mapping(folder / "mappable")


def write_folders(folder):
    """A folder of each kind that `save` writes, and the same model from `save_weights`."""
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_layers": 1, "num_heads": 2}
    config = qmoe.models.DecoderConfig(
        vocab_size=12, num_experts=2, top_k=2, model_type="mixtral", **sizes
    )
    outputs = {}
    for name, experts, attention in (
        ("compressed", "nvfp4", ["fp8-g16", "mxfp4", "w4a16-asym", "w8a8-token"]),
        ("native", "w4a16-g8-asym-ordered", ["hif8", "w8a8-static", "nvfp4", "fp8"]),
    ):
        model = qmoe.models.Decoder(config).requires_grad_(False)
        qmoe.quantize(model, "w8a16")
        block = model.layers[0]
        block.mlp.experts = layers.QuantGroupedExperts(2, 32, 8, experts)
        for part, scheme in zip("qkvo", attention, strict=True):
            setattr(
                block.self_attn,
                f"{part}_proj",
                layers.LinearWeightQuant(32, 32, False, scheme=scheme),
            )
        for key, tensor in block.state_dict().items():
            if key.endswith("_proj.weight"):
                tensor.view(torch.uint8).random_(0, 64)
            elif key.endswith("order"):
                tensor.copy_(torch.rand(tensor.shape).argsort())
            elif key.endswith("offset"):
                tensor.random_(-3, 4)
            elif key.endswith("scale"):
                tensor.fill_(121 if tensor.dtype == torch.uint8 else 1 / 32)
        qmoe.save(model, folder / name)
        qmoe.save_weights(model, folder / f"{name}.safetensors")
        outputs[name] = model(INPUT_IDS)
    save_file(outputs, folder / "outputs.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
