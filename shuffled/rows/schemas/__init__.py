"""A schema for each kind of batch, which says how its rows are encoded, merged and cast."""
