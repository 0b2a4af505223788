"""Counts what a network computes and stores, by the definitions of the NeuroBench benchmark."""

from snn.profiling.report import PopulationProfile, Profile, ProjectionProfile
from snn.profiling.run import profile

__all__ = ["PopulationProfile", "Profile", "ProjectionProfile", "profile"]
