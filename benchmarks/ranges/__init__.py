"""Work that is tuned once for ranges of sizes, timed at sizes that are drawn afterwards."""
