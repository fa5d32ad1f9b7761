"""Models as a user writes them: qmoe's layers and their own, through public names alone."""

import torch
from torch import nn
from torch.nn.functional import conv1d, scaled_dot_product_attention

from qmoe import layers

H, VOCAB = 16, 30
LATENT = {"hidden_size": H, "num_attention_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 12}
LATENT |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 6}
INDEXER = {"index_topk": 5, "index_n_heads": 16, "index_head_dim": 8}


class ShortConv(nn.Module):
    """LFM2's gated causal convolution."""

    def __init__(self, hidden=H, width=3, bias=True):
        super().__init__()
        self.in_proj = layers.Linear(hidden, 3 * hidden, bias)
        self.conv = nn.Conv1d(hidden, hidden, width, groups=hidden, bias=bias)
        self.out_proj = layers.Linear(hidden, hidden, bias)

    def forward(self, x, cache=None):
        before, after, y = self.in_proj(x).mT.chunk(3, 1)
        past = y.new_zeros(*y.shape[:2], self.conv.kernel_size[0] - 1)
        if cache is not None:
            past = cache.state("conv", past)
        y = torch.cat([past, before * y], -1)
        if cache is not None:
            cache.advance(x.shape[1], conv=y[..., x.shape[1] :])
        y = conv1d(y, self.conv.weight, self.conv.bias, groups=y.shape[1])
        return self.out_proj((after * y).mT)


class OwnAttention(nn.Module):
    """torch's attention, with a sine of the position added to queries and keys."""

    def __init__(self, window=None):
        super().__init__()
        self.qkv, self.window = nn.Linear(H, 3 * H), window

    def forward(self, x, cache=None):
        steps = torch.arange(x.shape[1], device=x.device)
        positions = steps.expand(x.shape[:2]) if cache is None else cache.positions(x)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        q, k = (t + positions.sin()[:, None, :, None].to(t.dtype) for t in (q, k))
        if cache is None:
            ago = steps[:, None] - steps
            mask = (ago >= 0) & (ago < (self.window or len(steps)))
        else:
            k, v, mask = cache.append(k, v, window=self.window)
            cache.advance(x.shape[1])
        return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


MIXERS = {
    "conv": ShortConv,
    "own": OwnAttention,
    "own_window": lambda: OwnAttention(window=3),
    "rotary": lambda: layers.RotaryAttention(H, 2, 1, rotary_dim=4),
    "window": lambda: layers.RotaryAttention(H, 2, window=4, sinks=True),
    "latent": lambda: layers.LatentAttention(layers.LatentAttentionConfig(**LATENT)),
    "sparse": lambda: layers.QuantIndexerAttention(
        layers.IndexerAttentionConfig(**LATENT, **INDEXER), None
    ),
}


class Model(nn.Module):
    """A mixer for each of `kinds`, and then one MoE block."""

    def __init__(self, kinds="rotary"):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB, H), layers.Linear(H, VOCAB)
        self.mixers = nn.ModuleList(MIXERS[kind]() for kind in kinds.split())
        self.norm = layers.RMSNorm(H)
        self.moe = layers.MoEBlock(layers.TopKRouter(H, 2, 2), layers.GroupedExperts(2, H, 8))
        self.requires_grad_(False).eval()

    def between(self, x, cache):
        """For a test to override."""
        return x

    def forward(self, input_ids, cache=None):
        x = self.embedding(input_ids)
        for i, mixer in enumerate(self.mixers):
            x = x + mixer(self.norm(x), None if cache is None else cache[i]) * 0.7
        x = self.between(x, cache)
        x += self.moe(x)
        return self.head(x)


def ids(*shape):
    return torch.randint(VOCAB, shape)


def assert_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def decoder_status(model):
    """How a `Decoder` ran its last call by itself: the whole step, or else just its layers."""
    return [replayer.status.how for replayer in model._replayers]
