"""Everything that touches transformers. Modules are imported on demand, as that takes seconds."""
