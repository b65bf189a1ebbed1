"""The loop on a pool: its error estimate, and a transformer's learning curve."""
