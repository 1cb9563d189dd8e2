"""How much memory the experts may take, as a user writes it."""

import re
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real

Amount = int | float | str

_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|(?:([kmgt])(i?))?b?)", re.IGNORECASE | re.ASCII)
_FORMS = "a number of bytes, a size such as 4GB or 512MiB, or a share of the experts such as 50%"


@dataclass(frozen=True)
class Budget:
    value: Fraction
    is_share: bool = False

    def in_bytes(self, all_experts: int) -> int:
        return int(self.value * all_experts if self.is_share else self.value)


def parse_budget(amount: Amount) -> Budget:
    if isinstance(amount, bool) or not isinstance(amount, Real | str):
        raise TypeError(f"the expert budget must be {_FORMS}; got {type(amount).__name__}")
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
    raise ValueError(f"the expert budget must be {_FORMS}; got {amount!r}")
