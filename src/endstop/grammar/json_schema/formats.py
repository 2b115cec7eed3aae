"""The values of `format` that the grammar enforces, as patterns. Any other is only a note."""

_HEX = "[0-9A-Fa-f]"

# RFC 3339
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_MONTH_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_MONTH_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:([0-5]\d|60)(\.\d+)?(Z|[+-]{_HOUR_MINUTE})"
_DURATION_TIME = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION_DATE = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"

# RFC 1123 and RFC 5321
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")'

# RFC 3986
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_32_BITS = f"({_GROUP}:{_GROUP}|{_IPV4})"
_AFTER_GAP = [*(f"({_GROUP}:){{{n}}}{_LAST_32_BITS}" for n in range(5, -1, -1)), _GROUP, ""]
_IPV6 = f"({_GROUP}:){{6}}{_LAST_32_BITS}|" + "|".join(
    f"(({_GROUP}:){{0,{before - 1}}}{_GROUP})?::{after}" if before else f"::{after}"
    for before, after in enumerate(_AFTER_GAP)
)
_PERCENT = f"%{_HEX}{_HEX}"


def _uri_character(extra: str) -> str:
    return rf"([\w.~!$&'()*+,;={extra}-]|{_PERCENT})"


_AUTHORITY = rf"({_uri_character(':')}*@)?({_uri_character('')}*|\[[0-9A-Fa-f:.]+\])(:\d*)?"
_PATH = f"(/{_uri_character(':@/')}*)?"
_FROM_ROOT = f"//{_AUTHORITY}{_PATH}|/({_uri_character(':@')}+{_PATH})?"
_QUERY_FRAGMENT = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_URI = f"[A-Za-z][A-Za-z0-9+.-]*:({_FROM_ROOT}|{_uri_character(':@')}+{_PATH})?{_QUERY_FRAGMENT}"
_RELATIVE_URI = f"({_FROM_ROOT}|{_uri_character('@')}+{_PATH})?{_QUERY_FRAGMENT}"

# RFC 6570 and RFC 6901
_VARIABLE = rf"(\w|{_PERCENT})(\.?(\w|{_PERCENT}))*(:[1-9]\d{{0,3}}|\*)?"
_EXPRESSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}}"
_POINTER = "(/([^~]|~[01])*)?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)",
    "email": f"{_MAILBOX}@{_HOSTNAME}",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "uri-template": rf"([!#$&(-;=?-\[\]_a-z~]|{_PERCENT}|{_EXPRESSION})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
