from skghofl._stats.moments import buffer_rows as buffer_rows  # TRANSITIONAL
