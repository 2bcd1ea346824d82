"""Every HTTP decision, with no framework. The adapters only translate."""
