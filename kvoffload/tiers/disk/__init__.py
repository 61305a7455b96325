"""The disk tier: pack files, and the index over them."""
