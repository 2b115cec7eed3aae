"""What can be learnt of the SGLang workers behind a router, which hides their flags."""

from typing import Any

from endstop.backends.adapters.sglang.dialects import FLAGS


def common_info(infos: list[Any]) -> dict[str, Any]:
    """Their /server_info, if every worker answers and they agree. Else only what holds for all."""
    if not (infos and all(info and isinstance(info, dict) for info in infos)):
        return {}
    lengths = [info["max_req_input_len"] for info in infos if info.get("max_req_input_len")]
    agree = all(info.get(name) == infos[0].get(name) for info in infos for name in FLAGS)
    return (infos[0] if agree else {}) | {"max_req_input_len": min(lengths, default=None)}
