"""The settings of `geoalloc.report`."""

from dataclasses import dataclass

from geoalloc.config.fields import unhashed


@dataclass
class ReportConfig:
    root: str = unhashed("outputs")
