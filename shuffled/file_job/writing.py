"""What the output's files are: their format, their compression and their columns."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from shuffled.base.extras import need_arrow
from shuffled.file_job.plan import JobOptions
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, inputs
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import Context, Format
from shuffled.sources.inputs import Inputs

CONVERSIONS = ("parquet", "arrow", "jsonl", "csv", "tsv")
PIPE = "-"

_SEPARATED = {"csv", "tsv"}
_FOR_PIPES = ("text", "jsonl", "csv", "tsv")


def target_name(source: str, out: str, to: str | None) -> str:
    """Name the output's format, which the suffix of `--out` may imply."""
    implied = inputs.format_of_suffix(inputs.suffix_of(PurePosixPath(out).name))
    name = to or (implied if implied in CONVERSIONS else source)
    if out == PIPE and name not in _FOR_PIPES:
        raise ValueError(f"{name} cannot go to standard output: pass --to jsonl or --to csv")
    return name


@dataclass(frozen=True)
class FileWriter:
    """This writes the batches of the input's format as files of the output's."""

    source: Format
    target: Format  # It is the source itself unless the rows are converted.
    suffix: str
    columns: Sequence[str] | None
    # From CSV to CSV and from JSON to JSON, cells stay as they are, as they all get this type.
    as_typed: str
    types: Types = dataclasses.field(default_factory=dict)

    @property
    def uses_tables(self) -> bool:
        return self.target is not self.source or bool(self.columns and self.target.writes_tables)

    def settled(self, types: Types) -> Types:
        """Return the types with which columns are written, given what their rows hold."""
        if self.as_typed:
            return dict.fromkeys(types, Seen(forced=self.as_typed))
        # Parquet has no struct without fields.
        return {
            n: Seen(forced="json") if seen.has_empty_object else seen for n, seen in types.items()
        }

    def write(self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool) -> None:
        if self.uses_tables:
            self.target.write_tables(path, map(self._table, batches), has_header=has_header)
            return
        if self.columns:
            batches = (self.source.select(batch, self.columns or ()) for batch in batches)
        self.source.write(path, batches, rows, has_header=has_header)

    def _table(self, batch: Any) -> Any:
        import pyarrow as pa

        from shuffled.sources.formats.tables import without_row_numbers

        is_text = isinstance(batch, Strings)
        pieces = streams.bounded(batch, self.source.parsed_bytes) if is_text else [batch]
        table = pa.concat_tables(
            self.source.columns(piece).table(self.columns, self.types) for piece in pieces
        )
        return table if self.columns or self.target.shows_batches else without_row_numbers(table)


def new_writer(
    found: Inputs, source: Format, name: str, options: JobOptions, out: str
) -> FileWriter:
    """Settle how the output is written. By default that is as the first input file is."""
    first, is_converted = found.files[0], name != found.format_name
    if is_converted or (options.columns and source.writes_tables):
        need_arrow("--to" if is_converted else "--columns")
    target = inputs.new_format(name, Context()) if is_converted else source
    suffix = "" if is_converted else inputs.suffix_of(first.path.name).replace(".tgz", ".tar")
    if not suffix and (is_converted or target.codecs):
        suffix = inputs.FORMATS[name].suffixes[0]
    whole = {each.name: each.suffixes[0] for each in compression.COMPRESSIONS}
    codecs, codec = target.codecs or ("none", *whole), options.compression
    if codec not in (None, *codecs):
        raise ValueError(f"--compression for {name} is one of {', '.join(codecs)}, not {codec!r}")
    if target.codecs:
        target.codec = codec or target.codec
    else:
        if codec is None and out != PIPE:
            packed = compression.of_suffix(PurePosixPath(out).suffix.lower())
            packed = packed or compression.of_bytes(streams.first_bytes(first))
            codec = packed and packed.name
        suffix += whole.get(codec or "", "")
    as_typed = (
        "text"
        if {name, found.format_name} <= _SEPARATED
        else "json" * (name == "jsonl" and not is_converted)
    )
    return FileWriter(source, target, suffix, options.columns or None, as_typed)
