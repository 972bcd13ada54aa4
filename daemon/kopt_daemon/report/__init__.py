"""Results put into words and pictures, shared by the terminal and the editors."""
