"""The kernel generator: a program, its rewrites, a plan and a loop nest. It imports no TVM."""
