"""The CSV manifest that `label` extends. The user's edits are never overwritten."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping

from pipeline import storage
from pipeline.core.errors import GlassworkError
from pipeline.sources.listing.csv_manifest import (
    MODEL_COLUMN,
    create_missing_header_error,
    find_columns,
    format_group,
    parse_group,
    read_manifest,
    resolve_row_path,
)
from pipeline.sources.listing.split_names import parse_split_cell
from pipeline.sources.listing.table import decode_text, find_table, read_rows
from pipeline.storage.tree import DirectoryTree, PathParts, normalize_name, to_path_parts, to_url

CONFIDENCE_COLUMN = "confidence"
_HEADER = f"path,scene,{CONFIDENCE_COLUMN},{MODEL_COLUMN}\n"
_PARSER_BY_COLUMN = {"group": parse_group, "split": parse_split_cell}


class LabelManifest:
    """The current content of the manifest at `url`, or an empty manifest if there is no such file.

    Raises:
        GlassworkError: If the file exists and is not a manifest.
    """

    def __init__(self, url: str, tree: DirectoryTree) -> None:
        self._url = url
        self._tree = tree
        self._directory = to_path_parts(url)[:-1]
        data = storage.read_if_present(url)
        text = decode_text(data) if data else _HEADER
        table = find_table(text, ["path"], url)
        if table is None or (data and read_manifest(tree, to_path_parts(url)) is None):
            raise create_missing_header_error(to_path_parts(url))
        self._separator = table.separator
        self._columns = {
            column_name: column_index for column_index, column_name in enumerate(table.header)
        } | find_columns(table, url)
        rows_by_line = {row.line: list(row.cells) for row in read_rows(text, table.separator, url)}
        self._header = rows_by_line[table.line]
        self._rows = list(rows_by_line.values())
        data_rows = [row for line, row in rows_by_line.items() if line > table.line]
        # A spreadsheet may have dropped the apostrophe that keeps a group name from being a formula.
        for row in data_rows:
            if (group := parse_group(self._get_cell(row, "group"))) and format_group(group) != group:
                row[self._columns["group"]] = format_group(group)
        self._rows_by_path = {
            resolve_row_path(tree, self._directory, self._get_cell(row, "path")): row for row in data_rows
        }

    def get_value(self, path_parts: PathParts, column_name: str) -> str:
        """Return the photo's cell in the column `column_name`, or "" if the row or the column is missing."""
        return self._get_cell(self._rows_by_path.get(path_parts, []), column_name)

    def is_labelled(self, path_parts: PathParts) -> bool:
        """Return whether the photo has a scene or a prediction. An unsure or cleared prediction also counts."""
        return bool(self.get_value(path_parts, "scene") or self.get_value(path_parts, MODEL_COLUMN))

    def can_store_path(self, path_parts: PathParts) -> bool:
        """Return whether the photo's path is unchanged by a round trip through the `path` column."""
        path = self._format_path(path_parts)
        return path.splitlines() == [path] and resolve_row_path(self._tree, self._directory, path.strip()) == path_parts

    def fill_empty_cells(self, path_parts: PathParts, cells: Mapping[str, str]) -> None:
        """Write `cells` into the photo's empty cells, adding its row and any missing column."""
        for column_name, value in {"path": self._format_path(path_parts), **cells}.items():
            self._set_value(path_parts, column_name, self.get_value(path_parts, column_name) or value)

    def merge_value(self, path_parts: PathParts, column_name: str, value: str) -> None:
        """Copy `value`, which another manifest or a directory assigns, to the photo's `group` or `split` cell.

        This is a three-way merge. The column `copied_group` or `copied_split` records the value that was last copied,
        which distinguishes an edit of the cell from a change of `value`.

        Raises:
            GlassworkError: If the cell was edited and `value` has changed too, and they differ.
        """
        base_column = f"copied_{column_name}"
        cell, new_cell = self.get_value(path_parts, column_name), format_group(value)
        current_value, base_value, new_value = (
            normalize_name(_PARSER_BY_COLUMN[column_name](text) or "")
            for text in (cell, self.get_value(path_parts, base_column), new_cell)
        )
        if new_value in (current_value, base_value):
            return
        if current_value not in ("", base_value):
            raise GlassworkError(
                f"{self._url}: the {column_name} of {self._format_path(path_parts)} is {cell!r}, but the SOURCE "
                f"arguments give {value!r}; make them equal, or empty the cell to use {value!r}"
            )
        self._set_value(path_parts, column_name, new_cell)
        self._set_value(path_parts, base_column, new_cell)

    def write_file(self) -> None:
        """Write the manifest. Non-ASCII text gets a byte order mark, which Excel needs to detect UTF-8."""
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator, lineterminator="\n").writerows(self._rows)
        storage.write(self._url, text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))

    def _set_value(self, path_parts: PathParts, column_name: str, value: str) -> None:
        if path_parts not in self._rows_by_path:
            self._rows_by_path[path_parts] = []
            self._rows.append(self._rows_by_path[path_parts])
        if column_name not in self._columns:
            self._columns[column_name] = len(self._header)
            self._header.append(column_name)
        row = self._rows_by_path[path_parts]
        row += [""] * (len(self._header) - len(row))
        row[self._columns[column_name]] = value

    def _get_cell(self, row: list[str], column_name: str) -> str:
        column_index = self._columns.get(column_name, len(row))
        return row[column_index] if column_index < len(row) else ""

    def _format_path(self, path_parts: PathParts) -> str:
        """Return the photo's `path` cell. A leading ./ stops a spreadsheet from evaluating a name such as =1.dng."""
        if path_parts[: len(self._directory)] != self._directory:
            return to_url(path_parts)
        relative_path = "/".join(path_parts[len(self._directory) :])
        return relative_path if relative_path[0].isalnum() else f"./{relative_path}"
