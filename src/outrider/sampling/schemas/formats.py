"""The formats that llguidance holds in JSON, as patterns for strings that have no quotes.

Each allows every value of its format. Those for addresses and durations check only the shape.
"""

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"

FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "duration": "^P([0-9]+[YMWD])*([0-9]+[YMWD]|T([0-9]+[HMS])+)$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": rf"^({_BYTE}\.){{3}}{_BYTE}$",
    "ipv6": rf"^({_HEX}{{0,4}}:){{2,8}}({_HEX}{{0,4}}|({_BYTE}\.){{3}}{_BYTE})$",
    "hostname": rf"^{_LABEL}(\.{_LABEL})*\.?$",
    "email": '^([!-?A-~]+|"[ -~]*")@[!-?A-~]+$',
    "uri": "^[A-Za-z][A-Za-z0-9+.-]*:[!-~]*$",
}
