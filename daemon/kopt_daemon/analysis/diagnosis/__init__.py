"""Pure rules that turn a timing, counters and predictions into a diagnosis."""
