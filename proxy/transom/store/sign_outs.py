"""The visits to the dashboard that a person has ended. They are stored so that every process refuses their cookies.

A visit's name begins with the time at which it expires, so names sort by that time.
"""

from transom.store.database import Database

_PREFIX = "signed-out:"


async def add_sign_out(database: Database, visit: str, now: int) -> None:
    """Also drops the visits that have expired since."""
    await database.write(
        [
            (f"DELETE FROM meta WHERE name LIKE '{_PREFIX}%' AND name < $1", [(f"{_PREFIX}{now}",)]),
            ("INSERT INTO meta VALUES ($1, '') ON CONFLICT DO NOTHING", [(_PREFIX + visit,)]),
        ]
    )


async def has_signed_out(database: Database, visit: str) -> bool:
    return bool(await database.browse("SELECT 1 FROM meta WHERE name = $1", _PREFIX + visit))
