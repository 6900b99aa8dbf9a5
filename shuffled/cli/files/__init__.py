"""The file shuffle: finding inputs, reading and writing each format, and running the tasks."""
