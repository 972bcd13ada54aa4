"""The kopt daemon, its command line, and every layer beneath them."""

__version__ = "0.1.0"
