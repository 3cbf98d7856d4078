"""Column names match whatever their case, spaces, hyphens or underscores."""

import re
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=4096)
def fold_name(column: str) -> str:
    return re.sub(r"[\s_-]", "", column).casefold()


class Columns(dict[str, Any]):
    """A row that keeps the file's spellings, and is looked up by any spelling. An exact one wins."""

    def __missing__(self, name: object) -> Any:
        for column, value in self.items():
            if fold_name(column) == fold_name(str(name)):
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return fold_name(str(name)) in map(fold_name, self)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
