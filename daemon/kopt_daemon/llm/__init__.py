"""Model providers, prompt templates and reply parsing.

To add a provider, write a `ModelApi` and an `open_api` for it, as `anthropic_api` does, and add its row to
`VENDORS` in core/choices.py. The flag, the settings and the handling of its key all follow from that row.
The VS Code extension keeps its own list, in src/vendors.ts and package.json under editors/vscode/.
"""
