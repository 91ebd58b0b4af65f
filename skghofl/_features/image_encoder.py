has_bfloat16 = None  # TRANSITIONAL: tests/conftest.py patches this name
