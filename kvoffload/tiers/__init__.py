"""The RAM, disk and shared tiers, and the records that a store keeps beside its blocks."""
