"""Finding, fetching and loading weights."""
