"""The libraries whose models can be trained, behind one interface."""
