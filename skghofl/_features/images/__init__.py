"""From image files and arrays to the RGB picture that a viewer would show."""
