from skghofl._model.table_encoder import TableEncoder as ColumnStep  # noqa: F401  # TRANSITIONAL
