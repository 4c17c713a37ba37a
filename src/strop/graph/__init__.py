"""The graph: types, primitives, composites, `ops`, differentiation and batching."""
