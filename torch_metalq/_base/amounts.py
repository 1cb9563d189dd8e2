"""A number of bytes, or a share of some, as a user writes it."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

Amount = int | float | str

_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|(?:([kmgt])(i?))?b?)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Budget:
    value: Fraction
    is_share: bool = False

    def in_bytes(self, whole: int) -> int:
        return int(self.value * whole if self.is_share else self.value)


def parse_size(amount: Amount, name: str) -> int:
    """In bytes. `name` is that of the argument."""
    rule = f"{name} must be a number of bytes, or a size such as 4GB or 512MiB"
    if (size := parse_amount(amount, rule)).is_share:
        raise ValueError(f"{rule}; got {amount!r}")
    return int(size.value)


def parse_amount(amount: Amount, rule: str) -> Budget:
    if isinstance(amount, bool) or not isinstance(amount, Real | str):
        raise TypeError(f"{rule}; got {type(amount).__name__}")
    if not isinstance(amount, str):
        # 0.5 or 4.5 was hardly meant as bytes.
        if amount >= 0 and amount % 1 == 0:
            return Budget(Fraction(int(amount)))
    elif found := _AMOUNT.fullmatch(amount.strip()):
        number, percent, prefix, binary = found.groups()
        value = Fraction(number)
        if prefix:
            return Budget(value * (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower())))
        if percent and value <= 100:
            return Budget(value / 100, is_share=True)
        if not percent and value.denominator == 1:
            return Budget(value)
    raise ValueError(f"{rule}; got {amount!r}")
