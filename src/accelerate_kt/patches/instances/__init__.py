"""Methods that are replaced on single objects, or inside a `with` block. The layers below install them."""
