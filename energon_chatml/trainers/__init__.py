"""One-line integrations with trainers. Each module imports its trainer only when it is used."""
