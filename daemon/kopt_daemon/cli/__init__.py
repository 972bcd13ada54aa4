"""The kopt command."""
