"""From placements to local shapes and collectives."""
