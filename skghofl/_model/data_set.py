from skghofl._io.records import Records
from skghofl._io.source import ReadOptions


def label_column(records: Records, options: ReadOptions) -> str | None:  # TRANSITIONAL
    return records.options_for(options).label_column
