from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StringOrList(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: str
    def __init__(self, one: _Optional[str] = ...) -> None: ...

class BoolOrList(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: bool
    def __init__(self, one: _Optional[bool] = ...) -> None: ...

class Int64OrList(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: int
    def __init__(self, one: _Optional[int] = ...) -> None: ...

class TokenIdsOrList(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: PackedIds
    def __init__(self, one: _Optional[_Union[PackedIds, _Mapping]] = ...) -> None: ...

class SamplingParamsOrList(_message.Message):
    __slots__ = ("one",)
    ONE_FIELD_NUMBER: _ClassVar[int]
    one: SamplingParams
    def __init__(self, one: _Optional[_Union[SamplingParams, _Mapping]] = ...) -> None: ...

class Int64List(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, items: _Optional[_Iterable[int]] = ...) -> None: ...

class TokenIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class PackedIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: bytes
    def __init__(self, ids: _Optional[bytes] = ...) -> None: ...

class SamplingParams(_message.Message):
    __slots__ = ("max_new_tokens", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "min_new_tokens", "n", "json_schema", "structural_tag", "ignore_eos", "no_stop_trim", "logit_bias", "sampling_seed")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    MIN_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    STRUCTURAL_TAG_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    NO_STOP_TRIM_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_SEED_FIELD_NUMBER: _ClassVar[int]
    max_new_tokens: int
    stop_token_ids: Int64List
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    min_new_tokens: int
    n: int
    json_schema: str
    structural_tag: str
    ignore_eos: bool
    no_stop_trim: bool
    logit_bias: _containers.ScalarMap[str, float]
    sampling_seed: int
    def __init__(self, max_new_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Union[Int64List, _Mapping]] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., min_new_tokens: _Optional[int] = ..., n: _Optional[int] = ..., json_schema: _Optional[str] = ..., structural_tag: _Optional[str] = ..., ignore_eos: _Optional[bool] = ..., no_stop_trim: _Optional[bool] = ..., logit_bias: _Optional[_Mapping[str, float]] = ..., sampling_seed: _Optional[int] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("rid", "input_ids", "stream", "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num")
    RID_FIELD_NUMBER: _ClassVar[int]
    INPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    RETURN_LOGPROB_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_START_LEN_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_NUM_FIELD_NUMBER: _ClassVar[int]
    rid: StringOrList
    input_ids: TokenIdsOrList
    stream: bool
    sampling_params: SamplingParamsOrList
    return_logprob: BoolOrList
    logprob_start_len: Int64OrList
    top_logprobs_num: Int64OrList
    def __init__(self, rid: _Optional[_Union[StringOrList, _Mapping]] = ..., input_ids: _Optional[_Union[TokenIdsOrList, _Mapping]] = ..., stream: _Optional[bool] = ..., sampling_params: _Optional[_Union[SamplingParamsOrList, _Mapping]] = ..., return_logprob: _Optional[_Union[BoolOrList, _Mapping]] = ..., logprob_start_len: _Optional[_Union[Int64OrList, _Mapping]] = ..., top_logprobs_num: _Optional[_Union[Int64OrList, _Mapping]] = ...) -> None: ...

class LogprobEntry(_message.Message):
    __slots__ = ("logprob", "token_id")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    token_id: int
    def __init__(self, logprob: _Optional[float] = ..., token_id: _Optional[int] = ...) -> None: ...

class LogprobEntries(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[LogprobEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[LogprobEntry, _Mapping]]] = ...) -> None: ...

class NullableTopLogprobs(_message.Message):
    __slots__ = ("row",)
    ROW_FIELD_NUMBER: _ClassVar[int]
    row: LogprobEntries
    def __init__(self, row: _Optional[_Union[LogprobEntries, _Mapping]] = ...) -> None: ...

class FinishAbort(_message.Message):
    __slots__ = ("message", "status_code")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    STATUS_CODE_FIELD_NUMBER: _ClassVar[int]
    message: str
    status_code: int
    def __init__(self, message: _Optional[str] = ..., status_code: _Optional[int] = ...) -> None: ...

class FinishReason(_message.Message):
    __slots__ = ("stop", "length", "abort")
    STOP_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    stop: Empty
    length: Empty
    abort: FinishAbort
    def __init__(self, stop: _Optional[_Union[Empty, _Mapping]] = ..., length: _Optional[_Union[Empty, _Mapping]] = ..., abort: _Optional[_Union[FinishAbort, _Mapping]] = ...) -> None: ...

class GenerateMetaInfo(_message.Message):
    __slots__ = ("prompt_tokens", "finish_reason", "output_token_logprobs", "output_top_logprobs", "cached_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKEN_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    finish_reason: FinishReason
    output_token_logprobs: LogprobEntries
    output_top_logprobs: _containers.RepeatedCompositeFieldContainer[NullableTopLogprobs]
    cached_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., finish_reason: _Optional[_Union[FinishReason, _Mapping]] = ..., output_token_logprobs: _Optional[_Union[LogprobEntries, _Mapping]] = ..., output_top_logprobs: _Optional[_Iterable[_Union[NullableTopLogprobs, _Mapping]]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("meta_info", "output_ids")
    META_INFO_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    meta_info: GenerateMetaInfo
    output_ids: TokenIds
    def __init__(self, meta_info: _Optional[_Union[GenerateMetaInfo, _Mapping]] = ..., output_ids: _Optional[_Union[TokenIds, _Mapping]] = ...) -> None: ...

class ErrorBody(_message.Message):
    __slots__ = ("message", "code")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    message: str
    code: int
    def __init__(self, message: _Optional[str] = ..., code: _Optional[int] = ...) -> None: ...

class GenerateStreamError(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: ErrorBody
    def __init__(self, error: _Optional[_Union[ErrorBody, _Mapping]] = ...) -> None: ...

class GenerateStreamItem(_message.Message):
    __slots__ = ("frame", "error")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    frame: GenerateResponse
    error: GenerateStreamError
    def __init__(self, frame: _Optional[_Union[GenerateResponse, _Mapping]] = ..., error: _Optional[_Union[GenerateStreamError, _Mapping]] = ...) -> None: ...

class HealthCheckResponse(_message.Message):
    __slots__ = ("healthy",)
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    healthy: bool
    def __init__(self, healthy: _Optional[bool] = ...) -> None: ...

class GetModelInfoResponse(_message.Message):
    __slots__ = ("model_path", "served_model_name", "tokenizer_path", "is_generation", "preferred_sampling_params")
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_PATH_FIELD_NUMBER: _ClassVar[int]
    IS_GENERATION_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_SAMPLING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    model_path: str
    served_model_name: str
    tokenizer_path: str
    is_generation: bool
    preferred_sampling_params: str
    def __init__(self, model_path: _Optional[str] = ..., served_model_name: _Optional[str] = ..., tokenizer_path: _Optional[str] = ..., is_generation: _Optional[bool] = ..., preferred_sampling_params: _Optional[str] = ...) -> None: ...

class DeploymentInfo(_message.Message):
    __slots__ = ("max_running_requests",)
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    max_running_requests: int
    def __init__(self, max_running_requests: _Optional[int] = ...) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("max_context_length", "max_total_num_tokens", "incremental_streaming_output", "deployment_info", "num_reserved_tokens")
    MAX_CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCREMENTAL_STREAMING_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_INFO_FIELD_NUMBER: _ClassVar[int]
    NUM_RESERVED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_context_length: int
    max_total_num_tokens: int
    incremental_streaming_output: bool
    deployment_info: DeploymentInfo
    num_reserved_tokens: int
    def __init__(self, max_context_length: _Optional[int] = ..., max_total_num_tokens: _Optional[int] = ..., incremental_streaming_output: _Optional[bool] = ..., deployment_info: _Optional[_Union[DeploymentInfo, _Mapping]] = ..., num_reserved_tokens: _Optional[int] = ...) -> None: ...
