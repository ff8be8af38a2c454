"""Measuring on boards that run TVM's own RPC server, leased from TVM's own tracker."""
