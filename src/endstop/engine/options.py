"""The embedded engine's options."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

_Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def _torch_name(value: Any) -> str:
    return str(value).removeprefix("torch.")


class EngineOptions(BaseModel):
    """The keyword options of the local backend; docs/api.md explains them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    device: Annotated[str, BeforeValidator(str)] = "auto"
    dtype: Annotated[_Dtype, BeforeValidator(_torch_name)] = "auto"
    runner: Literal["auto", "packed", "native"] = "auto"
    kv_cache_bytes: PositiveInt | None = None
    max_batch_tokens: PositiveInt = 512
    max_sequences: PositiveInt = 256
    draft: Annotated[str, BeforeValidator(str)] | None = None  # "lookup", or a model
    draft_tokens: Annotated[int, Field(ge=1, le=64)] = 5
