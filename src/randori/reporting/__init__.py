"""The HTML report about some runs. `report` is the entry point.

Python works out numbers and text, and the templates hold all the markup, so everything is escaped
in one place. The page has no script, and its own policy forbids any script or request.
"""
