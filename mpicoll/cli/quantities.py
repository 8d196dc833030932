"""Sizes, times and rates, as people type them on a command line."""

import argparse
import re

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*"
_FRACTIONS = {"": 1, "m": 1e-3, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "n": 1e-9}
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


def byte_sizes(text: str) -> list[int]:
    matches = [re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", word.strip().upper()) for word in text.split(",")]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"sizes are byte counts joined by commas, as in 16,3000,1M, not {text!r}")
    return [int(match[1]) * _UNITS[match[2] or ""] for match in matches if match]


def seconds(text: str) -> float:
    match = re.fullmatch(_NUMBER + "(?:([muµμn]?)s)?", text.strip().lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"a time is seconds, or has a unit, as in 5us or 0.1ms, not {text!r}")
    return float(match[1]) * _FRACTIONS[match[2] or ""]


def bytes_a_second(text: str) -> float:
    """`b` and `bit` are bits, and `B` is bytes. A multiple with neither could mean either, so it is refused."""
    match = re.fullmatch(_NUMBER + "(?:([kKMGTmgt]?)(bit|b|B)(?:/s|ps)?)?", text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"a rate is bytes a second, or has a unit, as in 100Gbit/s or 8GB/s: {text!r}")
    return float(match[1]) * _MULTIPLES[(match[2] or "").lower()] / (8 if match[3] in ("bit", "b") else 1)
