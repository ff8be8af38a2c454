"""What a run shows: progress and its summary."""
