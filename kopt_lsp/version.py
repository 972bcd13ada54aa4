"""The version that the server reports."""

from importlib.metadata import PackageNotFoundError, version


def installed_version() -> str:
    try:
        return version("kopt-lsp")
    except PackageNotFoundError:
        return "from source"
