"""Text files, tokens and tables, for the rest of the library. Nothing here is public."""

__all__: list[str] = []
