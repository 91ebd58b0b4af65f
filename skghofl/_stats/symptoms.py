from skghofl._stats.screening import Finding as Finding  # TRANSITIONAL
