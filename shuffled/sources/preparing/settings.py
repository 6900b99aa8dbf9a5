"""The settings inside libraries that change what `prepare` computes, and that no pickle carries."""

import decimal
import importlib
import locale
import sys
from typing import Any, NamedTuple, Self

_CATEGORIES = locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME


class Settings(NamedTuple):
    """These are the caller's settings. The defaults are those of a new process."""

    torch_dtype: str = "float32"
    # These are the precision, the rounding, and the least and the greatest exponent.
    decimals: tuple[Any, ...] = 28, decimal.ROUND_HALF_EVEN, -999999, 999999
    locales: tuple[str, ...] = ("C",) * len(_CATEGORIES)

    @classmethod
    def current(cls) -> Self:
        # Another thread may be half way through importing torch.
        get_dtype = getattr(sys.modules.get("torch"), "get_default_dtype", lambda: "float32")
        context = decimal.getcontext()
        return cls(
            str(get_dtype()).removeprefix("torch."),
            (context.prec, context.rounding, context.Emin, context.Emax),
            tuple(map(locale.setlocale, _CATEGORIES)),
        )

    def apply_over(self, old: "Settings") -> None:
        """Give a worker those that differ from `old`. What `prepare` has set itself stays."""
        if self.torch_dtype != old.torch_dtype:
            torch = importlib.import_module("torch")
            torch.set_default_dtype(getattr(torch, self.torch_dtype))
        if self.decimals != old.decimals:
            decimal.setcontext(decimal.Context(*self.decimals))
        if self.locales != old.locales:
            for category, name in zip(_CATEGORIES, self.locales, strict=True):
                locale.setlocale(category, name)
