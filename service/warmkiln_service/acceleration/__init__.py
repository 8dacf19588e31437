"""`warmkiln.accelerate`: the fleet's engines inside anyone's diffusers pipeline."""
