"""The pages and the inspector, as Dash components."""
