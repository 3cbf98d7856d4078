"""OLMo-core as a back end. No other package imports that library."""
