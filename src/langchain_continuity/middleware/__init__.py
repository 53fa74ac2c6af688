"""The middlewares, their base class, and the pipeline and stack that compose them."""
