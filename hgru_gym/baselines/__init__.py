"""The non-neural methods that the models are compared with. `registry.METHODS` names them."""
