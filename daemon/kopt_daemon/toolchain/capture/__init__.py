"""Records the launches of the user's own program, and keeps them."""
