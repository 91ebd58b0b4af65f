from skghofl._features.images.pixels import as_pixel_range  # noqa: F401  # TRANSITIONAL
