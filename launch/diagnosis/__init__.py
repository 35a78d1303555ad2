"""What a trial came to, and why. Nothing here imports torch."""

from launch.diagnosis.log import classify
from launch.diagnosis.result import diagnose
from launch.diagnosis.signs import Finding

__all__ = ["Finding", "classify", "diagnose"]
