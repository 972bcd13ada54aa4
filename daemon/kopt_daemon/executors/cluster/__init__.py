"""Cards on other machines, reached through a Dask scheduler. Needs the `cluster` extra."""
