"""Running a study over a network."""
