"""The kopt daemon, its command line, and every layer beneath them."""
