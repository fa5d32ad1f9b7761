"""Build a small MoE transformer from layers; train, quantize, save, reload and run it."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import qmoe
from qmoe.layers import (
    GroupedExperts,
    KVCache,
    LayerCache,
    MoEBlock,
    RMSNorm,
    RotaryAttention,
    TopKRouter,
)

RHYME = "Eight experts sat in a row; the router picked two, and told them to go.\n"
WIDTH, EXPERTS = 64, 8


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = RMSNorm(WIDTH), RMSNorm(WIDTH)
        self.attention = RotaryAttention(WIDTH, num_heads=4, num_kv_heads=2)
        self.moe = MoEBlock(
            TopKRouter(WIDTH, EXPERTS, top_k=2),
            GroupedExperts(EXPERTS, WIDTH, intermediate_size=64),
        )

    def forward(self, x: Tensor, cache: LayerCache | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cache)
        return x + self.moe(self.moe_norm(x))


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.norm = RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.embedding.weight = self.head.weight

    # All that qmoe.generate asks of a model: take `cache`, and hand cache[i] to attention layer i.
    def forward(self, input_ids: Tensor, cache: KVCache | None = None) -> Tensor:
        x = self.embedding(input_ids)
        for i, block in enumerate(self.blocks):
            x = block(x, None if cache is None else cache[i])
        return self.head(self.norm(x))


def train(model: nn.Module) -> None:
    text = torch.tensor(list(RHYME.encode()))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(80):
        loss = nn.functional.cross_entropy(model(text[None, :-1])[0], text[1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"Trained in float to a loss of {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="Eight")
    parser.add_argument("--scheme", default="w4a8")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = ByteModel()
    train(model)
    print(qmoe.quantize(model, args.scheme))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        qmoe.save_weights(model, path)
        with torch.device("meta"):  # no float weights are ever allocated
            reloaded = ByteModel()
        qmoe.load_weights(reloaded, path)
    print(reloaded)

    steps = qmoe.generate(reloaded, [list(args.prompt.encode())], 100, stop_tokens=ord("\n"))
    print(args.prompt + bytes(map(int, steps)).decode(errors="replace").rstrip("\n"))


if __name__ == "__main__":
    main()
