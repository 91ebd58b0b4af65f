from skghofl._io.records import Records, as_records  # noqa: F401  # TRANSITIONAL
