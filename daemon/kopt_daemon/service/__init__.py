"""The daemon's protocol, server and client."""
