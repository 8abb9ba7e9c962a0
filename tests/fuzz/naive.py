"""Slow and plain readings, by the standard library alone. `None` is malformed."""

import ipaddress


def is_number(text):
    return text.isascii() and text.isdigit()


def network(text, *, strict=False):
    """`ipaddress` also takes zones, netmasks and lengths with leading zeros, which no prefix has."""
    address, slash, length = text.strip().partition("/")
    if "%" in address or (slash and not (is_number(length) and length == (length.lstrip("0") or "0"))):
        return None
    try:
        return ipaddress.ip_network(text.strip(), strict=strict)
    except ValueError:
        return None


def asn(value):
    if isinstance(value, str):
        text = value.strip()
        digits = text[2:] if text[:2] in ("AS", "as", "As", "aS") else text
        high, _, low = digits.partition(".")
        if all(is_number(half) and len(half) <= 5 and str(int(half) % 2**16) == half for half in (high, low)):
            return None if low == "0" and digits == text else int(high) * 2**16 + int(low)
        value = int(digits) if is_number(digits) and len(digits) <= 10 else None
    return int(value) if type(value) in (int, float) and 0 <= value < 2**32 and value % 1 == 0 else None


def vrp(prefix, max_length, origin):
    found = network(prefix, strict=True) if isinstance(prefix, str) and "/" in prefix else None
    if found is None or asn(origin) is None or type(max_length) not in (int, float):
        return None
    fits = max_length in range(found.prefixlen, found.max_prefixlen + 1)
    return (found, int(max_length), asn(origin)) if fits else None


def vrps_of(table):
    return {(record.network, record.max_length, record.asn) for record in table or ()}


def own_length(prefix):
    """What a blank max length stands for."""
    length = str(prefix).strip().partition("/")[2]
    return int(length) if is_number(length) else None
