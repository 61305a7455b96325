"""The shared tier: packs in a bucket or on a shared filesystem, with no catalog and no locks."""
