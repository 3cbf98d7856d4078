"""Ray: start-up, placement, and the actors that host the plain classes of the other packages."""
