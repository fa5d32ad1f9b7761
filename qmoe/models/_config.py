"""What a decoder is made of."""

from dataclasses import dataclass

from qmoe.layers import LatentAttentionConfig, LinearScaling, Llama3Scaling, SwiGLUClamp, YaRN


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The shape of a `Decoder`. Most fields are options of the layers, and are described there.

    Attributes:
        intermediate_size: of one expert.
        attention_scale: multiplies the attention scores; None means ``head_dim ** -0.5``.
        qkv_bias: biases on three projections, where `attention_bias` gives all four one.
        windows: each layer's sliding window or None; empty if no layer has one.
        latent_attention: makes the attention DeepSeek's, and replaces its other options.
        dense_layers: those that have one network of `dense_size` in place of experts.
        shared_size: of the shared experts together; 0 for none.
        embedding_scale: multiplies the embeddings.
        residual_scale: multiplies what each block adds to the residual stream.
        logits_divisor: divides the logits.
        model_type: the family, by its name in transformers. It decides how the model is saved.
        added_biases: the names of norms and linear layers that have a bias although the family's
            do not, as msModelSlim's smoothing leaves them.
        shared_indexer_layers: those that have no indexer, and attend to the keys that the last one
            before them picked. They need an `IndexerAttentionConfig` as `latent_attention`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_experts: int
    top_k: int

    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float = 10000.0
    yarn: YaRN | None = None
    attention_bias: bool = False
    qkv_bias: bool = False
    attention_scale: float | None = None
    windows: tuple[int | None, ...] = ()
    sinks: bool = False
    qk_norm: str | None = None
    clip_qkv: float | None = None
    latent_attention: LatentAttentionConfig | None = None

    renormalize: bool = True
    router_bias: bool = False
    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    routed_scale: float = 1.0
    expert_bias: bool = False
    clamp: SwiGLUClamp | None = None
    shared_size: int = 0
    shared_gate: bool = False
    dense_layers: tuple[int, ...] = ()
    dense_size: int = 0

    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    tie_embeddings: bool = False
    model_type: str = "granitemoe"
    rope_scaling: LinearScaling | Llama3Scaling | None = None
    added_biases: tuple[str, ...] = ()
    rotary_dim: int | None = None
    shared_indexer_layers: tuple[int, ...] = ()
