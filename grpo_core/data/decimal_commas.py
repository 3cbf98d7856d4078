"""Numbers in a semicolon file, which spreadsheets write where 1.234,5 is what others call 1,234.5."""

import re
from collections import defaultdict

from grpo_core.common.errors import InputError
from grpo_core.data.notes import enforces

# With any sign, currency, exponent or short unit.
NUMBER = re.compile(r"([-+\u2212€$£\s]*)(\d(?:[\d.,\s]{0,40}\d)?)((?:[eE][-+]?\d+)?\s*[^\d\s]{0,4}\s*)")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}([.\s]\d{3})+)(,\d+)?")
_DECIMAL_POINT = re.compile(r"(\d+|[1-9]\d{0,2}([,\s]\d{3})+)(\.\d+)?")


def use_decimal_points(rows: list[tuple[str, dict[str, str]]]) -> None:
    """Rewrites, in place, each column whose numbers can only have decimal commas. A row has its place."""
    columns = defaultdict(list)
    for where, values in rows:
        for name, cell in values.items():
            if (number := NUMBER.fullmatch(cell)) and not number[2].isdecimal():
                fits = bool(_DECIMAL_COMMA.fullmatch(number[2])), bool(_DECIMAL_POINT.fullmatch(number[2]))
                if any(fits):
                    columns[name].append((where, values, number, fits))
    for name, numbers in columns.items():
        commas, points = map(all, zip(*(fits for *_, fits in numbers), strict=True))
        marked = [(where, number) for where, _, number, _ in numbers if re.search("[.,]", number[2])]
        if marked and commas == points:
            if not enforces("numbers in a semicolon file must not be ambiguous"):
                continue
            where, number = marked[0]
            raise InputError(
                f"{where}: {number[0]!r} is ambiguous. Semicolon files may have decimal commas, and the "
                f"numbers in {name!r} fit {'both ways' if commas else 'neither way throughout'}. Save "
                "the file with commas between its cells, and numbers written like 1234.5."
            )
        for _, values, number, _ in numbers if commas else ():
            values[name] = number[1] + re.sub(r"[.\s]", "", number[2]).replace(",", ".") + number[3]
