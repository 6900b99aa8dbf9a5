"""Times every public call and flag on inputs of many shapes, each beside what else a user has."""
