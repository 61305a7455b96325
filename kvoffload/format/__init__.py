"""The bytes of a pack: bytes in, bytes out, and no file."""
