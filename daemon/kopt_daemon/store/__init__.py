"""The SQLite knowledge store."""
