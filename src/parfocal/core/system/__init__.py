"""The operating system's processes and memory."""
