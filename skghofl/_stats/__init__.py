"""Class statistics: the value, the federation and the accumulator."""
