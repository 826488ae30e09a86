"""Inputs for the dynamic-shape example `candidate_filter`."""

from tests.support.models import generate_normal


def generate_candidate_feeds(count, sign=1):
    return {"candidates": generate_normal(count, 32), "query": sign * generate_normal(1, 32, seed=1)}
