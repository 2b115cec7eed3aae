"""Checking the keyword options that a backend is opened with."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from endstop.contract.errors import SettingError
from endstop.contract.names import unknown_name
from endstop.contract.params import SETTING_SPELLINGS

_Options = TypeVar("_Options", bound=BaseModel)


def parse_options(model: type[_Options], backend: str, options: dict[str, Any]) -> _Options:
    for name in options.keys() - model.model_fields.keys():
        if name in SETTING_SPELLINGS:
            raise SettingError(
                f"{name} is a setting. Give it as params=SamplingParams({name}=...)."
            )
        raise SettingError(unknown_name(f"{backend} backend option", name, model.model_fields))
    try:
        return model(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]  # without its input, which may be a key
        name = ".".join(map(str, first["loc"]))
        raise SettingError(f"{name} {first['msg'].removeprefix('Input ')}.") from None
