"""The options that say how files are read. They are flags, or `format_options=` of a loader."""

import codecs
import csv
import dataclasses
import datetime
import io
import shlex
from collections.abc import Mapping
from typing import Any, Self

from shuffled.base.checks import check_int

_FOR_CSV = ("csv", "tsv")
# Each option but `hive` is for these formats alone.
_FORMATS = {
    **dict.fromkeys(["header", "separator", "quotes", "decimal", "skip_lines"], _FOR_CSV),
    "types": (*_FOR_CSV, "jsonl"),
    "encoding": (*_FOR_CSV, "jsonl", "text"),
}


@dataclasses.dataclass(frozen=True)
class FormatOptions:
    """These options settle what the files leave open. With None, the data decides."""

    header: bool | None = None
    separator: str | None = None
    quotes: bool | None = None
    decimal: str | None = None
    skip_lines: int = 0
    encoding: str | None = None  # None stands for UTF-8.
    types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    hive: bool = True

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> Self:
        """Check a user's options."""
        if not isinstance(given := {} if given is None else given, Mapping):
            raise TypeError(f"format_options must be a dict, not {given!r}")
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"format_options has no option {unknown[0]!r}; it has {known}")
        return cls(**{n: _checked(n, value) for n, value in given.items() if value is not None})

    @property
    def stated(self) -> dict[str, Any]:
        """These are the options that differ from their defaults."""
        defaults = vars(FormatOptions())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def check_format(self, format: str, file: object) -> None:
        for name, value in self.stated.items():
            if name == "types" and format in ("parquet", "arrow") and {*value.values()} == {"text"}:
                continue  # Their strings are then hashed as text, even if they spell times.
            if format not in (formats := _FORMATS.get(name, (format,))):
                raise ValueError(
                    f"{advice(name, value)} is for {' and '.join(formats)}, and {file} is {format}"
                )


def _checked(name: str, value: Any) -> Any:
    match name, value:
        case "header" | "quotes" | "hive", bool():
            return value
        case "separator", "tab" | "\\t":
            return "\t"
        case "separator", str() if len(value) == 1 and value.isascii() and value not in '"\r\n':
            return value
        case "decimal", "." | ",":
            return value
        case "skip_lines", _:
            return check_int(value, name, 0, 2**31)
        case "encoding", str():
            try:
                b"\0".decode(value, "ignore")
            except LookupError:
                raise ValueError(f"Python knows no encoding of text named {value!r}") from None
            return None if (codec := codecs.lookup(value).name) in ("utf-8", "utf-8-sig") else codec
        case "types", Mapping():
            return {str(column): _checked_type(kind) for column, kind in value.items()}
    expected = {
        "separator": "one ASCII character but a quote, or the word tab",
        "decimal": "a point or a comma",
        "encoding": "the name of an encoding",
        "types": "a dict of columns and their types",
    }
    raise ValueError(f"{name} must be {expected.get(name, 'True or False')}, not {value!r}")


def _checked_type(kind: object) -> str:
    try:
        if kind not in ("text", "number") and isinstance(kind, str) and "%" in kind:
            datetime.datetime.strptime(datetime.datetime.now(datetime.UTC).strftime(kind), kind)
        elif kind not in ("text", "number"):
            raise ValueError
    except Exception:  # A directive that comes twice is an error of `re`.
        raise ValueError(
            f"a column's type is text, number or a time format such as %d/%m/%Y, not {kind!r}"
        ) from None
    return str(kind)


def columns_advice(shared: list[str]) -> str:
    """Word the way out for files that differ in their columns, given those that all have."""
    csv.writer(record := io.StringIO()).writerow(shared)
    flag = f"--columns {shlex.quote(record.getvalue().rstrip())}"
    return f"name the columns that all files have, as in {flag} (columns={shared})"


def advice(name: str, value: Any) -> str:
    """Word an option for both of its users, as in "--no-header (format_options=...)"."""
    if isinstance(value, bool):
        flag = f"--{'' if value else 'no-'}{name}"
    elif name == "types":
        flag = " ".join(f"--type {shlex.quote(f'{c}={kind}')}" for c, kind in value.items())
    else:
        typed = "tab" if value == "\t" else shlex.quote(str(value))
        flag = f"--{name.replace('_', '-')} {typed}"
    return f"{flag} (format_options={ {name: value} })"
