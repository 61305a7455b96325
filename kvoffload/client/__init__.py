"""What programs and engines hold: the public `Store`, and its forms for a scheduler and a worker."""
