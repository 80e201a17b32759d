"""CSV files in which text stays text when a spreadsheet opens them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from unireid.errors import UserError
from unireid.files import replacing

FORMULA = r"[=+\-@\t\r']"  # what starts one, and the apostrophe that disarms it
NUMBER = r"[+-]?\d+(\.\d+)?$"


def write_csv(table: pd.DataFrame, file: Path) -> None:
    def disarmed(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(f"(?!{NUMBER}){FORMULA}", cell) else cell

    with replacing(file) as draft:
        table.map(disarmed).rename(columns=disarmed).to_csv(draft, index=False)


def read_csv(
    file: Path, columns: Sequence[str], numbers: Mapping[str, type] = {}, as_text: bool = True
) -> pd.DataFrame:
    """What `write_csv` wrote. It must have these columns."""
    try:
        rows = pd.read_csv(file, dtype=str, keep_default_na=False) if as_text else pd.read_csv(file)
        if absent := [name for name in columns if name not in rows]:
            raise ValueError(f"it has no column {absent[0]}")
        return rows.replace("^'", "", regex=True).astype(numbers)
    except (OSError, ValueError) as error:
        what = "its run's folder" if file.with_name("run.json").exists() else "it"
        raise UserError(
            f"{file} is not as a study left it ({error}). Move {what} away, and it is made again."
        ) from None
