"""The trial log, and its export to TVM's record formats."""
