"""Which blocks may be served, and which are evicted first."""
