"""Routes in a Parquet file, whose columns are named as those of a route list are. It needs pyarrow."""

from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rpki_supervisor.model.errors import InvalidInputError
from rpki_supervisor.model.tables.vrp_keys import Indices
from rpki_supervisor.model.text.columns import Column, as_list
from rpki_supervisor.model.text.printable import printable
from rpki_supervisor.readers.routes.route_rows import CellTable, ReadOptions, RouteRows, RowParser

_ROWS_AT_ONCE = 65_536


def read_parquet(file: IO[bytes], options: ReadOptions) -> Iterator[RouteRows]:
    """The routes in `file`, which has to be seekable."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InvalidInputError(
            "this is a Parquet file, which needs pyarrow: pip install 'rpki-supervisor[parquet]'"
        ) from None

    parser, done = RowParser("row", options), 0
    try:
        batches = pyarrow.parquet.ParquetFile(file, pre_buffer=False).iter_batches(
            _ROWS_AT_ONCE, use_threads=False
        )
        for batch in batches:
            table, rows = _ArrowTable(batch), np.arange(len(batch))
            columns = table.named_columns(options.columns or batch.schema.names, rows)
            yield parser.parse(table, columns, rows, rows + (done + 1))
            done += len(batch)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InvalidInputError(
            f"the Parquet file is truncated or damaged: {printable(str(error))}"
        ) from None


class _ArrowTable(CellTable):
    def __init__(self, batch: Any) -> None:
        super().__init__(batch.num_columns)
        self._batch = batch

    def whole(self, column: int, rows: Indices) -> Column:
        if column >= self.width:
            return [None] * len(rows)
        cells = self._batch.column(column)
        selected: Column = cells if len(rows) == len(cells) else cells.take(rows)
        return selected

    def values(self, column: int, rows: Indices) -> list[Any]:
        cells = as_list(self.whole(column, rows))
        return [cell.decode(errors="replace") if type(cell) is bytes else cell for cell in cells]
