"""Modelled times: task costs, the scheduler and traces."""
