"""Every network that acts, so that an agent loads without its algorithm."""
