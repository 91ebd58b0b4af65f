from skghofl._cli.options import flag as flag  # TRANSITIONAL
