"""study.toml: its schema, its phrases and its template."""
