"""Lookups, loads and saves across the tiers, and their threads."""
