"""What every result of the API can do: say whether it passes, and turn into JSON, a table or HTML."""

import json
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from benchfleet_protocol import serde
from benchfleet_protocol.util.nested import flatten
from benchfleet_protocol.util.text import escape_control_chars

from .status import OK

T = TypeVar("T")
Row = dict[str, Any]

HTML_ROWS = 50


def flat_rows(records: Iterable[Any], **shared: Any) -> list[Row]:
    """Returns a row for each dataclass, with nested keys joined by dots. `shared` columns come first."""
    return [{**shared, **flatten(serde.dump(record))} for record in records]


def point_columns(case: str | None, params: dict[str, Any]) -> Row:
    """Returns the columns that name a sweep point: its case, and each swept key."""
    return {"case": case, **{key: scalar(value) for key, value in params.items()}}


def scalar(value: Any) -> Any:
    """Returns a list or dict as JSON text, so that a table can be grouped by it."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


class Result:
    """The base of all results. Their fields are the keys of their command's JSON. Jupyter shows them as a table."""

    _repr_fields: ClassVar[tuple[str, ...]] = ()
    _columns: ClassVar[tuple[str, ...]] = ()  # of its table when that has no rows

    @property
    def exit_status(self) -> int:
        """The status that its command exits with."""
        return OK

    @property
    def ok(self) -> bool:
        """Whether it passes, which is whether `exit_status` is 0."""
        return self.exit_status == OK

    def to_dict(self) -> Any:
        """Returns what its command prints with `--json`."""
        return serde.dump(self)

    def to_pandas(self) -> Any:
        """Returns a tidy DataFrame. It needs pandas."""
        return data_frame(self._rows(), self._columns)

    def _rows(self) -> list[Row]:
        return [flatten(self.to_dict())]

    def __repr__(self) -> str:
        shown = (f"{name}={_brief(name, getattr(self, name))}" for name in self._repr_fields)
        return f"{type(self).__name__}({', '.join(shown)})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self._rows())


class ResultList(list[T], Result):
    """A list that is also a result, with a row for each item. Its `to_dict()` is a list, as its command's JSON is."""

    def _rows(self) -> list[Row]:
        return flat_rows(self)

    def _repr_html_(self) -> str:
        return html_table(f"{len(self):,} in all", self._rows())


def data_frame(rows: list[Row] | dict[str, Any], columns_if_empty: Iterable[str] = ()) -> Any:
    try:
        import pandas
    except ImportError:
        raise ImportError("to_pandas() needs pandas: pip install pandas, or benchfleet's extra `pandas`") from None
    return pandas.DataFrame(rows, columns=None if rows else list(columns_if_empty))


def _brief(name: str, value: Any) -> str:
    if isinstance(value, list):
        return str(len(value))
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, str):
        return repr(value[:8] if name in ("id", "job", "run", "a", "b") else _shorten(value, 40))
    return repr(value)


def _shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def html_table(caption: str, rows: list[Row]) -> str:
    """Renders the first rows. Columns without a value are left out, and all text is escaped."""
    import html

    def element(tag: str, value: Any) -> str:
        text = "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
        return f"<{tag}>{html.escape(escape_control_chars(_shorten(text, 160)))}</{tag}>"

    shown = rows[:HTML_ROWS]
    columns = [name for name in columns_of(shown) if any(row.get(name) not in (None, "", []) for row in shown)]
    if len(rows) > len(shown):
        caption += f": the first {len(shown)} of {len(rows):,} rows"
    head = "".join(element("th", name) for name in columns)
    body = "".join(f"<tr>{''.join(element('td', row.get(name)) for name in columns)}</tr>" for row in shown)
    # The classes keep Jupyter from typesetting a name that has dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{element("caption", caption)}'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    )
