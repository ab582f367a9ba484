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

# A doubled hyphen would start Punycode, which has rules of its own.
_LABEL = "[a-zA-Z0-9]{1,20}(?:-[a-zA-Z0-9]{1,20}){0,2}"
_DOMAIN = rf"(?:{_LABEL}\.){{1,3}}[a-zA-Z]{{2,24}}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_PORT = "(?:[1-5][0-9]{4}|6[0-4][0-9]{3}|[1-9][0-9]{0,3})"
_IN_URI = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})"
AFTER_SCHEME = (
    f"://(?:[a-zA-Z0-9._~:-]+@)?(?:{_DOMAIN}|localhost|{_IPV4})(?::{_PORT})?"
    f"(?:[/?]{_IN_URI}*)?(?:#{_IN_URI}*)?"
)
_WITHOUT_HOST = f"(?:(?:mailto|urn|tel|data):[a-zA-Z0-9+]|file:///){_IN_URI}*"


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
    "email": rf"[a-zA-Z0-9_%+-]{{1,20}}(?:\.[a-zA-Z0-9_%+-]{{1,20}}){{0,2}}@{_DOMAIN}",
    "hostname": f"(?:{_DOMAIN}|{_LABEL})",
    "uri": f"(?:[a-z][a-z0-9+.-]*{AFTER_SCHEME}|{_WITHOUT_HOST})",
    # The rest are pydantic's.
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    **dict.fromkeys(["path", "file-path", "directory-path"], r"[^\x00]+"),
    "password": r"[^\x00]*",
    "binary": r"[\t\n\r -~]*",  # Its length is in bytes.
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "ipvanyaddress": f"(?:{_IPV4}|[0-9a-f]{{1,4}}(?::[0-9a-f]{{1,4}}){{7}})",
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
}
# In `propertyNames`, llguidance's own formats are out of reach.
KEY_PATTERNS = PATTERNS | {"ipv4": _IPV4, "uuid": _uuid(4)}
