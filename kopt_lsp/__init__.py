"""The kopt language server."""
