"""One module for each file format, behind the interface in `format`."""
