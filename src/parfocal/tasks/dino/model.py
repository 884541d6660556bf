"""A trained backbone needs nothing of its own."""

from parfocal.models.metadata import ModelMetadata

METADATA = ModelMetadata
