"""goingbig: what you can train on the accelerators you have, with proof."""
