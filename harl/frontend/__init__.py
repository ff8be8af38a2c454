"""What comes in: targets, operators and limits, as people type them."""
