"""The `dist` dialect: meshes, placements, annotations and collectives."""
