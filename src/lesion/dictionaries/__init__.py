"""SAEs and transcoders: the type, its file formats, its place in a model, and a trainer."""
