"""A first look at a model: its predictions, layer by layer, and what excites its units."""
