"""The compiler: its pipeline of stages, and the result of running them."""
