"""What both hosts use to describe a sketch to the engine. Nothing here imports TVM."""
