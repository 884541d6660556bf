"""Translating other systems' recipes. An importer only translates: all that it needs is a native feature."""
