"""Where the registry keeps its records: a SQLite file, or PostgreSQL with standbys."""
