"""From a graph and what is known of its samples to a plan: `plan.analyse`.

docs/architecture.md follows a small model through each stage.
"""
