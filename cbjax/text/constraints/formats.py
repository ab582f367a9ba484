"""Patterns for the string formats that llguidance lacks, or for which it admits invalid text."""

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # The multiples of 4 from 04 to 96.
_MONTH_AND_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
LOCAL_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?"
_TIME = f"{LOCAL_TIME}(?:Z|[+-]{_HOUR_AND_MINUTE})"

_N = "[0-9]{1,5}"
_PERIOD = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

# Two hyphens after two letters would start Punycode, which has rules of its own.
_LABEL = "(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*|[a-zA-Z0-9]{3,}(?:-+[a-zA-Z0-9]+)*)"
_LAST_LABEL = "[a-zA-Z][a-zA-Z0-9]*(?:-[a-zA-Z0-9]+)*"  # A number would make an IP address.
_SHORT_LABELS_END = "(?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
LONGEST_HOSTNAME = 253
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"
_SOME_GROUPS = f"(?:{_GROUP}(?::{_GROUP}){{0,2}})?"
_IPV6 = f"(?:{_GROUP}(?::{_GROUP}){{7}}|{_SOME_GROUPS}::{_SOME_GROUPS})"
_HOST = rf"(?:(?:{_LABEL}\.)*{_LAST_LABEL}|{_IPV4}|\[{_IPV6}\])"
_PORT = "(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_ESCAPE = "%[0-9a-fA-F]{2}"
_IN_URI = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|{_ESCAPE})"
_USER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:-]|{_ESCAPE})+@"
_FRAGMENT = f"(?:#{_IN_URI}*)?"
AFTER_SCHEME = f"://(?:{_USER})?{_HOST}(?::{_PORT})?(?:[/?]{_IN_URI}*)?{_FRAGMENT}"
_HOSTLESS_SCHEME = "(?:about|cid|data|doi|geo|magnet|mailto|news|sip|sms|tag|tel|urn)"
_WITHOUT_HOST = f"(?:{_HOSTLESS_SCHEME}:[a-zA-Z0-9+?-]|file:///){_IN_URI}*{_FRAGMENT}"


def _uuid(version: int) -> str:
    digit = "[0-9a-fA-F]"
    return f"{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89abAB]{digit}{{3}}-{digit}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


PATTERNS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"{DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_PERIOD})?|{_PERIOD}|{_N}W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+{_LAST_LABEL}",
    "hostname": rf"(?:[a-zA-Z0-9]{_SHORT_LABELS_END}\.)*[a-zA-Z]{_SHORT_LABELS_END}",
    "uri": f"(?:[a-z][a-z0-9+.-]*{AFTER_SCHEME}|{_WITHOUT_HOST})",
    # The rest are pydantic's.
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **dict.fromkeys(["path", "file-path", "directory-path"], r"[^\x00]+"),
    "password": r"[^\x00]*",
    "binary": r"[\t\n\r -~]*",  # Its length is in bytes.
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"(?:{_IPV4}|{_IPV6})",
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
}
# In `propertyNames`, llguidance's own formats are out of reach.
KEY_PATTERNS = PATTERNS | {"ipv4": _IPV4, "uuid": _uuid(4)}
