"""What diffusers' own code gets in place of a heavy module, or of a copy to the device."""
