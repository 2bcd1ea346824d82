"""HTTP clients, and the pools and bodies that SDKs are built on too."""
