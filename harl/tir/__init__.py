"""Reading, replaying and rewriting TVM's tensor programs."""
