"""The labels of the memory plans that the Memory and Summary pages compare."""

PLANNER_LABELS = {
    "real": "The file's plan",
    "ge": "GE's planner",
    "ge_today": "GE's planner with today's rules",
    "tight": "The tight planner",
    "lower_bound": "Lower bound",
}
