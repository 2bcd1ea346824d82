"""Apps that use Recloser, and the commands that show them off."""
