"""Build the user's model, load its weights and track which parts of it are trained."""
