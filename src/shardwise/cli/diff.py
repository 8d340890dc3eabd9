"""`shardwise diff`: whether two checkpoints hold the same weights."""

from typing import Annotated

import typer

from shardwise.checkpoint import sources
from shardwise.checkpoint.compare import compare
from shardwise.console import byte_progress, say


def diff(
    a: Annotated[str, typer.Argument(help="A checkpoint in any format, or a Hub name.")],
    b: Annotated[str, typer.Argument(help="Another, in any format and layout.")],
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Allow this absolute difference, and different dtypes."),
    ] = None,
) -> None:
    """Compare logical tensors bit for bit. Exits with 0 if they are the same, and 1 if not."""
    with byte_progress("Comparing") as progress:
        found = compare(sources.read(a), sources.read(b), tolerance=tolerance, progress=progress)
    for name, difference in found.differences.items():
        say(f"{name}: {difference}")
    for setting in found.settings:
        say(f"Note: the configurations differ in {setting}")
    if found.differences:
        say(f"{len(found.differences):,} of {found.tensors:,} tensors differ.")
        raise typer.Exit(1)
    alike = "identical" if tolerance is None else f"within {tolerance:g}"
    say(f"All {found.tensors:,} tensors are {alike}.")
