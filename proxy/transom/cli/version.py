from typing import Annotated

from typer import Exit, Option


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"transom {version('transom')}")
        raise Exit


def common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass
