"""Endstop's own config: settings and a few keys about the model, all at the top level."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from endstop.config.config import SETTING_KEYS, Config, split_validation
from endstop.contract.errors import SettingError
from endstop.contract.names import quote, snake_case, unknown_name
from endstop.contract.values import Integer

_OWN_KEYS: dict[str, Any] = {
    "backend": str,
    "model": str,
    "url": str,
    "max_model_len": Integer,
    "strict": bool,
    "checkpoint_defaults": bool,
}


def read(document: dict[str, Any]) -> Config:
    known = [*SETTING_KEYS, *_OWN_KEYS]
    content: dict[str, Any] = {}
    for spelling, value in document.items():
        key = snake_case(str(spelling))
        if key not in known:
            raise SettingError(unknown_name("key", spelling, known))
        if key in content:
            raise SettingError(f"The key {key!r} is given twice. Remove one.")
        content[key] = value
    own = {key: own_value(key, content.pop(key)) for key in _OWN_KEYS if key in content}
    params, validation_params = split_validation(content)
    given = {key: value for key, value in own.items() if value is not None}
    return Config(params=params, validation_params=validation_params, **given)


def own_value(key: str, value: Any) -> Any:
    """Check the value of a key that is not a setting."""
    if value is None:
        return None
    try:
        checked = TypeAdapter(_OWN_KEYS[key]).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise SettingError(f"{key} {problem} (got {quote(value)}).") from None
    if checked == "":
        raise SettingError(f"{key} is empty. Give a value, or remove the key.")
    return checked.strip().lower() if key == "backend" else checked
