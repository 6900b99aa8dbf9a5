"""`shuffled move-journal`."""

import asyncio
import contextlib
from pathlib import Path

import click

from shuffled.base.errors import ConflictError
from shuffled.base.wording import counted
from shuffled.cli.options import option
from shuffled.registry.journals.election import STATEMENT_S, SharedJournal
from shuffled.registry.journals.sqlite import JournalFile, set_aside
from shuffled.registry.journals.url import DatabaseUrl
from shuffled.registry.records import JournalRecord


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@option("--journal", metavar="URL", required=True, help="The database, which has no journal yet.")
def move_journal(file: Path, journal: str) -> None:
    """Move the SQLite journal of a stopped registry into PostgreSQL."""
    url = DatabaseUrl(journal)
    with contextlib.closing(JournalFile(file)) as source:
        asyncio.run(_fill(url, records := source.read()))
    kept = set_aside(file)
    click.echo(f"moved {counted(len(records), 'record')} to {url}; the file is now {kept}")


async def _fill(url: DatabaseUrl, records: list[JournalRecord]) -> None:
    from shuffled.registry.journals.postgres import Postgres  # It needs an extra.

    journal = SharedJournal(database := Postgres(url), "move-journal")
    try:
        async with asyncio.timeout(STATEMENT_S):
            if not await database.read():
                await journal.acquire()
        if await journal.read():
            raise ConflictError(
                f"{url} has a journal already: use an empty database, or drop the tables "
                "shuffled_records and shuffled_lease if that journal's cluster is gone"
            )
        await journal.write([(record, True) for record in records])
    except TimeoutError:
        raise ConflictError(f"{url} does not answer, or a registry is using it") from None
    finally:
        await journal.close()
