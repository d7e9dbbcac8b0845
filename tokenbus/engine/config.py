"""Parses config.json. The supported architectures differ only in the config classes of this module."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from tokenbus.engine.model_files import ModelError, read_json, read_optional_json

# The KV cache grows with the context, and a CPU needs many minutes to prefill a longer prompt.
MAX_CONTEXT_LENGTH = 32_768
EXTERNAL_BACKEND_HINT = "Serve it with vLLM or SGLang and pass --backend."

type PositiveInt = Annotated[int, Meta(gt=0)]


class BaseConfig(Struct, kw_only=True):
    """The fields that all architectures have. Field names and defaults are those of transformers."""

    activation_names: ClassVar[tuple[str, ...]]

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    hidden_act: str | None = None
    quantization_config: dict[str, Any] | None = None

    def get_unsupported_feature(self) -> str | None:
        """Describe the first setting that the engine does not implement, or return None."""
        if self.hidden_act not in (None, *self.activation_names):
            return f"its activation is {self.hidden_act!r}, and only {self.activation_names[0]!r} is supported"
        if self.quantization_config:
            return "its weights are quantized, and only bfloat16, float16 and float32 are supported"
        return None


class RopeConfig(Struct):
    rope_type: str | None = None
    type: str = "default"  # The name of rope_type in older checkpoints.
    rope_theta: float | None = None
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @property
    def scaling_type(self) -> str:
        return self.rope_type or self.type


class DecoderConfig(BaseConfig, kw_only=True):
    """Llama. A subclass overrides the values in which its architecture differs."""

    activation_names: ClassVar[tuple[str, ...]] = ("silu", "swish")
    has_qk_norm: ClassVar[bool] = False
    # The MLP's gate and up projections: two tensors, or one fused tensor whose first half of rows is the gate.
    gate_up_names: ClassVar[tuple[str, ...]] = ("mlp.gate_proj", "mlp.up_proj")
    down_name: ClassVar[str] = "mlp.down_proj"

    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    layer_types: tuple[str, ...] | None = None
    use_sliding_window: bool = False
    num_local_experts: int = 0
    position_embedding_type: str | None = "rope"
    partial_rotary_factor: float = 1.0
    rope_theta: float = 10_000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None  # Replaces rope_theta and rope_scaling from transformers 5 on.
    embedding_multiplier: float = 1.0
    attention_multiplier: float | None = None  # None means 1 / sqrt(head_size).
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def kv_head_count(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size

    @property
    def context_length(self) -> int:
        return min(self.max_position_embeddings, MAX_CONTEXT_LENGTH)

    @property
    def rope(self) -> RopeConfig:
        return self.rope_parameters or self.rope_scaling or RopeConfig()

    def get_unsupported_feature(self) -> str | None:
        if other_layer_types := set(self.layer_types or ()) - {"attention", "full_attention"}:
            return f"it has {', '.join(sorted(other_layer_types))} layers, and only full attention is supported"
        if self.use_sliding_window:
            return "it uses a sliding window, and only full attention is supported"
        if self.num_local_experts:
            return f"it has {self.num_local_experts} experts, and only dense models are supported"
        if self.position_embedding_type != "rope":
            return f"its position embedding is {self.position_embedding_type!r}, and only 'rope' is supported"
        if self.rope.scaling_type not in ("default", "llama3"):
            return f"its rope scaling is {self.rope.scaling_type!r}, and only 'llama3' is supported"
        if self.partial_rotary_factor != 1 or self.rope.partial_rotary_factor != 1:
            return "it sets partial_rotary_factor, and only RoPE on all channels is supported"
        if self.head_size % 16:
            return f"its head size is {self.head_size}, and onnxruntime needs a multiple of 16"
        return super().get_unsupported_feature()


class Qwen3Config(DecoderConfig, kw_only=True):
    has_qk_norm: ClassVar[bool] = True

    head_dim: int | None = 128
    max_position_embeddings: int = 32_768


class GraniteConfig(DecoderConfig, kw_only=True):
    attention_multiplier: float | None = 1.0


class GraniteHybridConfig(GraniteConfig, kw_only=True):
    """Granite 4. Only checkpoints without Mamba layers and without experts are supported."""

    gate_up_names: ClassVar[tuple[str, ...]] = ("shared_mlp.input_linear",)
    down_name: ClassVar[str] = "shared_mlp.output_linear"

    layer_types: tuple[str, ...] | None = ("mamba",)
    num_local_experts: int = 8
    position_embedding_type: str | None = None
    shared_intermediate_size: int = 1024

    @property
    def mlp_size(self) -> int:
        return self.shared_intermediate_size


class EncoderConfig(BaseConfig, kw_only=True):
    """BERT."""

    activation_names: ClassVar[tuple[str, ...]] = ("gelu",)

    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    position_embedding_type: str = "absolute"

    def get_unsupported_feature(self) -> str | None:
        if self.position_embedding_type != "absolute":
            return f"its position embedding is {self.position_embedding_type!r}, and only 'absolute' is supported"
        return super().get_unsupported_feature()


ARCHITECTURES: dict[str, type[DecoderConfig | EncoderConfig]] = {
    "LlamaForCausalLM": DecoderConfig,
    "GraniteForCausalLM": GraniteConfig,
    "GraniteMoeHybridForCausalLM": GraniteHybridConfig,
    "Qwen3ForCausalLM": Qwen3Config,
    "BertModel": EncoderConfig,
}
_ARCHITECTURES_BY_MODEL_TYPE = {name.removesuffix("ForCausalLM").lower(): name for name in ARCHITECTURES}


class SamplingDefaults(Struct, omit_defaults=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class _ArchitectureFields(Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None


class _EosField(Struct):
    eos_token_id: int | list[int] | None = None


def read_config(model_directory: Path) -> DecoderConfig | EncoderConfig:
    """Parse config.json in `model_directory`. Raise ModelError if the engine cannot run the model."""
    path = model_directory / "config.json"
    # Read the architecture first: an unsupported one would fail on a missing field, which hides the cause.
    declared = read_json(path, _ArchitectureFields)
    default_architecture = _ARCHITECTURES_BY_MODEL_TYPE.get(declared.model_type, declared.model_type)
    architecture = ", ".join(declared.architectures or [default_architecture])
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"its architecture is {architecture}, and the embedded engine runs only {', '.join(ARCHITECTURES)}."
            f" {EXTERNAL_BACKEND_HINT}"
        )
    config = read_json(path, ARCHITECTURES[architecture])
    if feature := config.get_unsupported_feature():
        raise ModelError(f"its architecture is {architecture}, but {feature}. {EXTERNAL_BACKEND_HINT}")
    return config


def read_sampling_defaults(model_directory: Path) -> SamplingDefaults:
    return read_optional_json(model_directory / "generation_config.json", SamplingDefaults)


def read_eos_ids(model_directory: Path) -> list[int]:
    """Return the EOS ids of both config files: chat models often list their end-of-turn token in only one."""
    eos_ids: list[int] = []
    for name in ("config.json", "generation_config.json"):
        declared = read_optional_json(model_directory / name, _EosField).eos_token_id
        if declared is not None:
            eos_ids += declared if isinstance(declared, list) else [declared]
    return list(dict.fromkeys(eos_ids))
