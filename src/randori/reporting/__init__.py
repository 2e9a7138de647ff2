"""One page about some runs. Python works out numbers and text, and templates hold all markup."""
