"""What the connectors of serving engines share. Nothing here imports an engine."""
