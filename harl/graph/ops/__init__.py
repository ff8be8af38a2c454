"""What each operator means: the primitives, and all other operators as compositions of them."""
