"""Where builds and trials run."""
