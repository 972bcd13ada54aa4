"""Model providers, prompts and reply parsing."""
