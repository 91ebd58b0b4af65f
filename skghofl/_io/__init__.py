"""Files: the container, tables, arrays and image folders."""
