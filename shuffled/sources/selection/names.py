"""Tells by its name whether a file or a folder is data."""

import re
from collections.abc import Collection

SUCCESS = "_SUCCESS"  # A writer adds this file when its output is complete.
UNFINISHED = "_UNFINISHED"  # shuffled keeps this file in an output on a server while it writes.


# Spark, Hadoop, Hive, Databricks, Dask and others leave these beside their data.
_BOOKKEEPING = re.compile(
    r"\..*|_(SUCCESS|UNFINISHED|FAILED|DONE|READY|metadata|common_metadata|logs|checkpoints?"
    r"|temporary([-_]\w+)?|(task_)?tmp(\.(-ext-)?\d[\d_]*)?|(started|committed)_(vacuum)?\d+"
    r"|spark_metadata|delta_log|impala_insert_staging|symlink_format_manifest|orc_acid_version"
    r"|_magic(_job-.*)?|_MACOSX|_pycache__)|lost\+found|shuffled-cache-\d+"
    r"|.*(_\$folder\$|\._COPYING_|\.crc)",
    re.DOTALL,
)
_ROUTINE = re.compile(r"_SUCCESS|.*(_\$folder\$|\.crc)")
_DESCRIBING = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors)"
    r"([-_.](mit|apache[-\d.]*|cc[-\w.]*))?(\.(md|rst|txt|cff|html|pdf))?"
    r"|(readme[-_.][a-z]{2}([-_][a-z]{2,4})?|contributing|code_of_conduct|data(set)?_?(card|sheet))"
    r"\.(md|rst)|((md5|sha\d+)sums?|checksums?)(\.(txt|md5|sha\d+))?"
    r"|(state|_?metadata|_?info|_?manifest|schema|stats|sizes|features|config|croissant"
    r"|datapackage|dataset[-_](infos?|dict|metadata))\.(json|ya?ml)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_CHECKSUM_SUFFIXES = (".md5", ".sha1", ".sha256", ".sha512")
# Hugging Face leaves the results of `map` and `filter` beside a data set that it has saved.
_CACHE = re.compile(r"cache-\w+\.arrow")


def is_bookkeeping(name: str) -> bool:
    """Recognize hidden names, and the markers and temporary folders of known writers."""
    return bool(_BOOKKEEPING.fullmatch(name))


def is_routine(name: str) -> bool:
    """Recognize the bookkeeping that is so common that no user needs to hear of it."""
    return bool(_ROUTINE.fullmatch(name))


def describing(names: Collection[str]) -> set[str]:
    """Pick the files that only describe the data from the files of one folder."""
    found = set(filter(_DESCRIBING.fullmatch, names))
    if "state.json" in found:
        found.update(filter(_CACHE.fullmatch, names))
    if sums := {name for name in names if name.endswith(_CHECKSUM_SUFFIXES)}:
        others = set(names) - sums
        others |= {name.partition(".")[0] for name in others}
        found.update(name for name in sums if name.rpartition(".")[0] in others)
    return found
